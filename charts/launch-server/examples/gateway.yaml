# Behind an inference gateway, scraped by the Prometheus Operator, and scaled on its queue.
inferencePool:
  enabled: true
  endpointPicker: {name: launch-server-epp}
serviceMonitor:
  enabled: true
autoscaling:
  mode: queue-length
