{{- if .Values.disruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "launch-server.name" . }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "launch-server.labels" . | nindent 6 }}
  maxUnavailable: 1 # minAvailable would block a node's drain when there is one replica
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
