# Runs behind an inference gateway. The Prometheus Operator scrapes the pods, and an autoscaler
# follows the length of their queues.
inferencePool:
  enabled: true
  endpointPicker: {name: launch-server-epp}
serviceMonitor:
  enabled: true
autoscaling:
  mode: queue-length
