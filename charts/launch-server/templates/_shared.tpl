{{/* The server and the Jobs share these templates. */}}

{{- define "launch-server.podSettings" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- if or .Values.serviceAccount.create .Values.serviceAccount.name }}
serviceAccountName: {{ include "launch-server.serviceAccount" . | quote }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" "schedulerName" "dnsPolicy" "dnsConfig" "hostAliases" }}
{{- with get $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "launch-server.command" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
command: [launch-server]
{{- end -}}

{{/* Renders the flags that select the model as a JSON list. */}}
{{- define "launch-server.modelArgs" -}}
{{- $args := list -}}
{{- with .Values.model.preset }}{{ $args = concat $args (list "--config" (printf "/etc/launch-server/%s.yaml" .)) }}{{ end -}}
{{- if .Values.models }}{{ $args = concat $args (list "--config" "/etc/launch-server-models/models.yaml") }}{{ end -}}
{{- $path := .Values.model.path -}}
{{- $hasModels := or .Values.models (regexMatch "(?m)^--models(=|$)" (join "\n" .Values.args)) -}}
{{- if and (eq .Values.model.source "image") (not $hasModels) }}{{ $path = $path | default "/models" }}{{ end -}}
{{- with $path }}{{ $args = concat $args (list "--model-path" .) }}{{ end -}}
{{- with .Values.model.revision }}{{ $args = concat $args (list "--revision" .) }}{{ end -}}
{{- if eq (int .Values.gpus) 0 }}{{ $args = concat $args (list "--device" "cpu") }}{{ end -}}
{{ toJson $args }}
{{- end -}}

{{/* Renders the flags that say how the model is loaded, as a JSON list. The kernels depend on them. */}}
{{- define "launch-server.loadArgs" -}}
{{- $args := include "launch-server.modelArgs" . | fromJsonArray -}}
{{- $ranks := mul .Values.nodes (max .Values.gpus 1) -}}
{{- if eq .Values.model.source "bucket" -}}
{{- if not (include "launch-server.nodeCacheClaim" .) -}}
{{- $args = concat $args (list "--object-cache-gb" 0) -}}
{{- else if .Values.nodeCache.bucketLimitGb -}}
{{- $args = concat $args (list "--object-cache-gb" .Values.nodeCache.bucketLimitGb) -}}
{{- end -}}
{{- end -}}
{{- if gt $ranks 1 }}{{ $args = concat $args (list "--tp-size" $ranks) }}{{ end -}}
{{ $args | toStrings | toJson }}
{{- end -}}

{{/* Renders the end of a container's `env`. `root` is the chart's context, and `hub` is true if the container calls the hub. */}}
{{- define "launch-server.moreEnv" -}}
{{- $values := .root.Values }}
{{- if and .hub $values.secret.hfToken }}
  - name: HF_TOKEN # for a gated or private model
    valueFrom:
      secretKeyRef: {name: {{ include "launch-server.secret" .root | quote }}, key: {{ quote $values.secret.hfToken }}, optional: true}
{{- end }}
{{- with $values.env }}
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* Renders a Job from its metadata up to its containers. `root` is the chart's context, and `name` ends the Job's name. */}}
{{- define "launch-server.job" -}}
{{- $name := .name -}}
{{- with .root -}}
metadata:
  name: {{ include "launch-server.name" . }}-{{ $name }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
  {{- /* The Job is a hook only in an upgrade. In an install, a hook would run before its volume exists. */}}
  {{- if .Release.IsUpgrade }}
  annotations:
    helm.sh/hook: pre-upgrade # the rollout waits until this Job is done
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  {{- end }}
spec:
  backoffLimit: 4
  ttlSecondsAfterFinished: 3600
  template:
    {{- if or .Values.podLabels .Values.models }}
    metadata:
      {{- with .Values.podLabels }}
      labels:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with include "launch-server.modelsAnnotation" . }}
      annotations:
        {{ . }}
      {{- end }}
    {{- end }}
    spec:
      restartPolicy: Never
      {{- include "launch-server.podSettings" . | nindent 6 }}
{{- end -}}
{{- end -}}
