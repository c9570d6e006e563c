{{- define "launch-server.name" -}}
{{- if contains .Chart.Name .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ .Release.Name }}-{{ .Chart.Name }}
{{- end -}}
{{- end -}}

{{/* This label selects a release's pods. Do not change it: a Deployment's selector is immutable. */}}
{{- define "launch-server.labels" -}}
app.kubernetes.io/name: {{ include "launch-server.name" . }}
{{- end -}}

{{/* These labels select the pods that take requests. In a group of nodes, only node 0 does. */}}
{{- define "launch-server.servingLabels" -}}
{{ include "launch-server.labels" . }}
{{- if gt (int .Values.nodes) 1 }}
leaderworkerset.sigs.k8s.io/worker-index: "0"
{{- end }}
{{- end -}}

{{- define "launch-server.scaleTarget" -}}
{{- if gt (int .Values.nodes) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
name: {{ include "launch-server.name" . }}-group
{{- else -}}
apiVersion: apps/v1
kind: Deployment
name: {{ include "launch-server.name" . }}
{{- end }}
{{- end -}}

{{- define "launch-server.replicas" -}}
{{- if kindIs "invalid" .Values.replicas -}}
# No `replicas`: applying a fixed count would override the autoscaler.
{{- else -}}
replicas: {{ int .Values.replicas }}
{{- end -}}
{{- end -}}

{{- define "launch-server.startupTimeout" -}}
{{ int (.Values.startupTimeout | default 1800) }}
{{- end -}}

{{- define "launch-server.modelsClaim" -}}
{{ .Values.volume.existingClaim | default (printf "%s-models" (include "launch-server.name" .)) }}
{{- end -}}

{{- define "launch-server.cacheClaim" -}}
{{ .Values.cache.existingClaim | default (printf "%s-cache" (include "launch-server.name" .)) }}
{{- end -}}

{{- define "launch-server.secret" -}}
{{ .Values.secret.name | default (include "launch-server.name" .) }}
{{- end -}}

{{- define "launch-server.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "launch-server.name" .) }}
{{- end -}}

{{/* Renders the name of the claim for the node's cache, or nothing. A volume's path is immutable, so the name changes with it. */}}
{{- define "launch-server.nodeCacheClaim" -}}
{{- if (.Values.nodeCache).path -}}
{{ include "launch-server.name" . }}-node-{{ sha256sum .Values.nodeCache.path | trunc 8 }}
{{- else -}}
{{ (.Values.nodeCache).existingClaim | default "" }}
{{- end -}}
{{- end -}}

{{- define "launch-server.prefixCacheType" -}}
{{ (.Values.prefixCache).type | default "none" }}
{{- end -}}

{{- define "launch-server.prefixCacheClaim" -}}
{{ .Values.prefixCache.existingClaim | default (printf "%s-prefixes" (include "launch-server.name" .)) }}
{{- end -}}

{{/*
Renders the annotation that a pod mounts as its config file. With a ConfigMap, a new list would
not start a rollout, and the Jobs that run before an upgrade would still see the old list.
*/}}
{{- define "launch-server.modelsAnnotation" -}}
{{- with .Values.models -}}
launch-server/models: {{ dict "models" . | toJson | toJson }}
{{- end -}}
{{- end -}}
