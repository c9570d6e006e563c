apiVersion: v1
kind: Service
metadata:
  name: launch-server
spec:
  selector: {app.kubernetes.io/name: launch-server}
  ports:
    - {name: http, port: 80, targetPort: http}
