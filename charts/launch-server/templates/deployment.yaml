{{- if eq (int .Values.nodes) 1 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "launch-server.name" . }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
  {{- with .Values.workloadAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{ include "launch-server.replicas" . }}
  selector:
    matchLabels:
      {{- include "launch-server.labels" . | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # a rollout needs room for one more pod
  progressDeadlineSeconds: {{ add (include "launch-server.startupTimeout" .) 600 }}
  template:
    {{- include "launch-server.podTemplate" . | nindent 4 }}
{{- end }}
