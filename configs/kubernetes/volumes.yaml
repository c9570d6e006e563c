# Pods on different nodes share these, so the storage class must offer ReadWriteMany.
# The read speed of the first sets the cold start.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: launch-server-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
# Compiled kernels: the first pod fills it, and the later ones compile nothing.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: launch-server-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 5Gi
