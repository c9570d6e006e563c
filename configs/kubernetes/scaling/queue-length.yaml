# From charts/launch-server, by `make manifests`: launch-server --values examples/volume.yaml --set autoscaling.mode=queue-length
# This needs Prometheus, and an adapter that serves these gauges on the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: launch-server
  labels:
    app.kubernetes.io/name: launch-server
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: launch-server
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: launch_server_requests_queued}
        target: {type: AverageValue, averageValue: "8"}
    # A busy pod that keeps up has an empty queue. This metric stops the autoscaler from removing it.
    - type: Pods
      pods:
        metric: {name: launch_server_requests_running}
        target: {type: AverageValue, averageValue: "96"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
