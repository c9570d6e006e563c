{{- if (.Values.grafanaDashboard).enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "launch-server.name" . }}-dashboard
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
    {{- .Values.grafanaDashboard.labels | default (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
  {{- with .Values.grafanaDashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  launch-server.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
