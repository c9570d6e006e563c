{{/* Renders the server's flags as a JSON list. The user's flags come last, so they take precedence. */}}
{{- define "launch-server.serverArgs" -}}
{{- $args := include "launch-server.loadArgs" . | fromJsonArray -}}
{{- $nodes := int .Values.nodes -}}
{{- if gt $nodes 1 -}}
{{- $args = concat $args (list "--nnodes" $nodes "--node-rank" "$(NODE_RANK)") -}}
{{- $args = concat $args (list "--dist-init-addr" "$(LWS_LEADER_ADDRESS):29500") -}}
{{- end -}}
{{- with .Values.startupTimeout }}{{ $args = concat $args (list "--startup-timeout" (int .)) }}{{ end -}}
{{- $args = concat $args (list "--shutdown-delay" (int .Values.shutdownDelay)) -}}
{{ concat $args (list "--shutdown-timeout" (int .Values.shutdownTimeout)) .Values.args | toStrings | toJson }}
{{- end -}}

{{/* Renders the pod's volumes as a YAML list. Each entry also has a `mount` for the container. */}}
{{- define "launch-server.volumes" -}}
{{- if eq .Values.model.source "volume" }}
- name: models
  mount: {mountPath: /models, readOnly: true}
  persistentVolumeClaim: {claimName: {{ include "launch-server.modelsClaim" . | quote }}, readOnly: true}
{{- else if eq .Values.model.source "hub" }}
- {name: models, mount: {mountPath: /models}, emptyDir: {}}
{{- end }}
{{- if eq .Values.cache.type "volume" }}
- name: cache
  mount: {mountPath: /cache}
  persistentVolumeClaim: {claimName: {{ include "launch-server.cacheClaim" . | quote }}}
{{- else if eq .Values.cache.type "emptyDir" }}
- {name: cache, mount: {mountPath: /cache}, emptyDir: {}}
{{- end }}
{{- if ne .Values.cache.type "image" }}
- {name: tmp, mount: {mountPath: /tmp}, emptyDir: {}} # scratch space for Triton
{{- end }}
{{- if gt (mul .Values.nodes .Values.gpus) 1 }}
- {name: shm, mount: {mountPath: /dev/shm}, emptyDir: {medium: Memory}} # for NCCL
{{- end }}
{{- end -}}

{{- define "launch-server.podTemplate" -}}
{{- $gpus := int .Values.gpus -}}
{{- $volumes := include "launch-server.volumes" . | fromYamlArray -}}
{{- $resources := deepCopy .Values.resources -}}
{{- $affinity := .Values.affinity -}}
{{- if $gpus -}}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) -}}
{{- end -}}
{{- with (.Values.rdma).devices -}}
{{- $resources = merge $resources (dict "limits" .) -}}
{{- end -}}
metadata:
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
    {{- if .Values.inferencePool.enabled }}
    inference.networking.k8s.io/engine-type: sglang # the endpoint picker then reads SGLang's metric names
    {{- end }}
    {{- with .Values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with .Values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  terminationGracePeriodSeconds: {{ add .Values.shutdownDelay .Values.shutdownTimeout 10 }} # --shutdown-delay, --shutdown-timeout, and time to exit
  {{- include "launch-server.podSettings" . | nindent 2 }}
  {{- range $key := list "topologySpreadConstraints" "runtimeClassName" }}
  {{- with get $.Values $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if or $gpus $affinity }}
  affinity:
    {{- if and $gpus (not (hasKey $affinity "nodeAffinity")) }}
    # The kernels need an Ampere GPU or a later one. NVIDIA's feature discovery sets this label.
    # A node that does not have the label is still eligible.
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: nvidia.com/gpu.compute.major, operator: NotIn, values: ["5", "6", "7"]}
    {{- end }}
    {{- with $affinity }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
  containers:
    - name: server
      {{- include "launch-server.command" . | nindent 6 }}
      args:
        {{- include "launch-server.serverArgs" . | fromJsonArray | toYaml | nindent 8 }}
      env:
        - {name: LAUNCH_SERVER_HOST, value: 0.0.0.0}
        {{- if ne .Values.model.source "bucket" }}
        - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: /models}
        {{- end }}
        - {name: LAUNCH_SERVER_CACHE_DIR, value: /cache}
        - {name: LAUNCH_SERVER_LOG_FORMAT, value: json}
        {{- if eq .Values.model.source "volume" }}
        - {name: HF_HUB_OFFLINE, value: "1"}
        {{- end }}
        {{- range $name, $key := dict "API_KEY" .Values.secret.apiKey "ADMIN_API_KEY" .Values.secret.adminApiKey }}
        {{- if $key }}
        - name: LAUNCH_SERVER_{{ $name }}
          valueFrom:
            secretKeyRef: {name: {{ include "launch-server.secret" $ | quote }}, key: {{ quote $key }}}
        {{- end }}
        {{- end }}
        {{- if gt (int .Values.nodes) 1 }}
        - name: NODE_RANK
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']
        {{- end }}
        {{- include "launch-server.moreEnv" (dict "root" . "hub" (eq .Values.model.source "hub")) | replace "\n" "\n      " }}
      ports:
        - {name: http, containerPort: 30000}
      # Probe every second, because a ready pod gets no request until a probe has succeeded.
      startupProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 1
        failureThreshold: {{ add (include "launch-server.startupTimeout" .) 30 }} # longer than --startup-timeout, so that the server can log which phase was stuck
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 1
        failureThreshold: 3
      livenessProbe:
        httpGet: {path: /livez, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 3
      resources:
        {{- toYaml $resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: {{ ne .Values.cache.type "image" }}
        capabilities: {drop: [ALL]{{ if (.Values.rdma).ipcLock }}, add: [IPC_LOCK]{{ end }}}
  {{- if $volumes }}
      volumeMounts:
        {{- range $volumes }}
        - name: {{ .name }}
          {{- toYaml .mount | nindent 10 }}
        {{- end }}
  volumes:
    {{- range $volumes }}
    - name: {{ .name }}
      {{- omit . "name" "mount" | toYaml | nindent 6 }}
    {{- end }}
  {{- end }}
{{- end -}}
