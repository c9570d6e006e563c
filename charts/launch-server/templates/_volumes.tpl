{{/* Each of these templates renders a YAML list of volumes. Every entry also has a `mount` for the container. */}}

{{/* Renders the volume at /models, if the model is already on it when the pod starts. */}}
{{- define "launch-server.filledVolume" -}}
{{- if eq .Values.model.source "volume" }}
- name: models
  mount: {mountPath: /models, readOnly: true}
  persistentVolumeClaim: {claimName: {{ include "launch-server.modelsClaim" . | quote }}, readOnly: true}
{{- else if eq .Values.model.source "image" }}
- name: models
  mount: {mountPath: /models, readOnly: true}
  image:
    reference: {{ (.Values.model.image).reference | default "" | quote }}
    {{- with (.Values.model.image).pullPolicy }}
    pullPolicy: {{ . }}
    {{- end }}
{{- end }}
{{- end -}}

{{/* Renders the config file that lists the models. See launch-server.modelsAnnotation. */}}
{{- define "launch-server.modelListVolume" -}}
{{- if .Values.models }}
- name: model-list
  mount: {mountPath: /etc/launch-server-models, readOnly: true}
  downwardAPI:
    items:
      - {path: models.yaml, fieldRef: {fieldPath: "metadata.annotations['launch-server/models']"}}
{{- end }}
{{- end -}}

{{- define "launch-server.serverVolumes" -}}
{{- include "launch-server.filledVolume" . }}
{{- if include "launch-server.nodeCacheClaim" . }}
- name: node-cache
  mount: {mountPath: /node-cache}
  persistentVolumeClaim: {claimName: {{ include "launch-server.nodeCacheClaim" . | quote }}}
{{- else if eq .Values.model.source "hub" }}
- {name: models, mount: {mountPath: /models}, emptyDir: {}}
{{- end }}
{{- if eq .Values.cache.type "volume" }}
- name: cache
  mount: {mountPath: /cache}
  persistentVolumeClaim: {claimName: {{ include "launch-server.cacheClaim" . | quote }}}
{{- else if ne .Values.cache.type "image" }}
- {name: cache, mount: {mountPath: /cache}, emptyDir: {}}
{{- end }}
{{- if ne .Values.cache.type "image" }}
- {name: tmp, mount: {mountPath: /tmp}, emptyDir: {}} # scratch space for Triton
{{- end }}
{{- if gt (mul .Values.nodes .Values.gpus) 1 }}
- {name: shm, mount: {mountPath: /dev/shm}, emptyDir: {medium: Memory}} # for NCCL
{{- end }}
{{- if eq (include "launch-server.prefixCacheType" .) "volume" }}
- name: prefix-cache
  mount: {mountPath: /prefix-cache}
  persistentVolumeClaim: {claimName: {{ include "launch-server.prefixCacheClaim" . | quote }}}
{{- end }}
{{- with (.Values.tls).secret }}
- name: tls
  mount: {mountPath: /etc/launch-server-tls, readOnly: true}
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- include "launch-server.modelListVolume" . }}
{{- end -}}

{{- define "launch-server.downloadVolumes" -}}
- name: models
  mount: {mountPath: /models}
  persistentVolumeClaim: {claimName: {{ include "launch-server.modelsClaim" . | quote }}}
- {name: cache, mount: {mountPath: /cache}, emptyDir: {}}
- {name: tmp, mount: {mountPath: /tmp}, emptyDir: {}}
{{- include "launch-server.modelListVolume" . }}
{{- end -}}

{{- define "launch-server.kernelsVolumes" -}}
{{- include "launch-server.filledVolume" . }}
- name: cache
  mount: {mountPath: /cache}
  persistentVolumeClaim: {claimName: {{ include "launch-server.cacheClaim" . | quote }}}
- {name: tmp, mount: {mountPath: /tmp}, emptyDir: {}}
{{- include "launch-server.modelListVolume" . }}
{{- end -}}

{{/* Renders a container's `volumeMounts`, with the user's. `root` is the chart's context, and `volumes` names one of the templates above. */}}
{{- define "launch-server.volumeMounts" -}}
{{- $volumes := include .volumes .root | fromYamlArray -}}
{{- if or $volumes .root.Values.extraVolumeMounts -}}
volumeMounts:
  {{- range $volumes }}
  - name: {{ .name }}
    {{- toYaml .mount | nindent 4 }}
  {{- end }}
  {{- with .root.Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}
{{- end -}}

{{/* Renders a pod's `volumes`, with the user's. It takes the same arguments. */}}
{{- define "launch-server.podVolumes" -}}
{{- $volumes := include .volumes .root | fromYamlArray -}}
{{- if or $volumes .root.Values.extraVolumes -}}
volumes:
  {{- range $volumes }}
  - name: {{ .name }}
    {{- omit . "name" "mount" | toYaml | nindent 4 }}
  {{- end }}
  {{- with .root.Values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}
{{- end -}}
