# From charts/launch-server, by `make manifests`: launch-server --values examples/volume.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: launch-server
  labels:
    app.kubernetes.io/name: launch-server
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: launch-server
  maxUnavailable: 1 # minAvailable would block a node's drain when there is one replica
  unhealthyPodEvictionPolicy: AlwaysAllow
