{{- if gt (int .Values.nodes) 1 -}}
# This needs LeaderWorkerSet 0.9 or later. Before that, maxUnavailable: 0 creates no pods.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # The controller creates a headless Service with this name, so it must differ from our Service's.
  name: {{ include "launch-server.name" . }}-group
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
  {{- with .Values.workloadAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{ include "launch-server.replicas" . }}
  startupPolicy: LeaderCreated # node 0 is not ready until the others have joined it
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: 1, maxUnavailable: 0} # a rollout needs room for one more group
  leaderWorkerTemplate:
    size: {{ int .Values.nodes }}
    restartPolicy: RecreateGroupOnPodRestart # a node cannot join a group that has started
    workerTemplate: # the leader uses this template too
      {{- include "launch-server.podTemplate" . | nindent 6 }}
{{- end }}
