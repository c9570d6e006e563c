# Serves HTTPS, and sends metrics to the Prometheus Operator and traces to a collector.
tls:
  secret: launch-server-tls # its certificate must name launch-server.NAMESPACE.svc
service:
  port: 443
otlpTracesEndpoint: http://collector.monitoring:4318
serviceMonitor:
  enabled: true
prometheusRule:
  enabled: true
grafanaDashboard:
  enabled: true
