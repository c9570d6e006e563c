{{/* The server and the download Job share these templates. */}}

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
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" }}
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
{{- with .Values.model.path }}{{ $args = concat $args (list "--model-path" .) }}{{ end -}}
{{- with .Values.model.revision }}{{ $args = concat $args (list "--revision" .) }}{{ end -}}
{{- if eq (int .Values.gpus) 0 }}{{ $args = concat $args (list "--device" "cpu") }}{{ end -}}
{{ toJson $args }}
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
