# From charts/launch-server, by `make manifests`: launch-server --values examples/volume.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: launch-server-models
  labels:
    app.kubernetes.io/name: launch-server
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: launch-server-cache
  labels:
    app.kubernetes.io/name: launch-server
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 5Gi
