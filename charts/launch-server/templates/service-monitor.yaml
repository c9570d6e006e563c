{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "launch-server.name" . }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "launch-server.labels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with (.Values.tls).secret }}
      scheme: https
      tlsConfig:
        {{- if $.Values.serviceMonitor.tlsConfig }}
        {{- toYaml $.Values.serviceMonitor.tlsConfig | nindent 8 }}
        {{- else }}
        # Prometheus calls each pod's address, which is not in the certificate.
        serverName: {{ include "launch-server.name" $ }}.{{ $.Release.Namespace }}.svc
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
        {{- end }}
      {{- end }}
{{- end }}
