{{- if .Values.inferencePool.enabled -}}
{{- $picker := .Values.inferencePool.endpointPicker -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "launch-server.name" . }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "launch-server.servingLabels" . | nindent 6 }}
  targetPorts:
    - number: 30000
  endpointPickerRef:
    name: {{ quote $picker.name }}
    port: {number: {{ int $picker.port }}}
    failureMode: {{ $picker.failureMode }}
{{- end }}
