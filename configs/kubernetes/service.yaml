# From charts/launch-server, by `make manifests`: launch-server --values examples/volume.yaml
apiVersion: v1
kind: Service
metadata:
  name: launch-server
  labels:
    app.kubernetes.io/name: launch-server
spec:
  selector:
    app.kubernetes.io/name: launch-server
  ports:
    - {name: http, port: 80, targetPort: http}
