{{/* Renders the server's flags as a JSON list. The user's flags come last, so they take precedence. */}}
{{- define "launch-server.serverArgs" -}}
{{- $args := include "launch-server.loadArgs" . | fromJsonArray -}}
{{- $nodes := int .Values.nodes -}}
{{- if gt $nodes 1 -}}
{{- $args = concat $args (list "--nnodes" $nodes "--node-rank" "$(NODE_RANK)") -}}
{{- $args = concat $args (list "--dist-init-addr" "$(LWS_LEADER_ADDRESS):29500") -}}
{{- end -}}
{{- $type := include "launch-server.prefixCacheType" . -}}
{{- if ne $type "none" -}}
{{- $folder := get (dict "node" "/node-cache/prefixes" "volume" "/prefix-cache/prefixes") $type -}}
{{- $args = concat $args (list "--prefix-cache-dir" ($folder | default .Values.prefixCache.url)) -}}
{{- with .Values.prefixCache.limitGb }}{{ $args = concat $args (list "--prefix-cache-gb" .) }}{{ end -}}
{{- end -}}
{{- if (.Values.tls).secret -}}
{{- $args = concat $args (list "--ssl-certfile" "/etc/launch-server-tls/tls.crt" "--ssl-keyfile" "/etc/launch-server-tls/tls.key") -}}
{{- if .Values.tls.verifyClients }}{{ $args = concat $args (list "--ssl-ca-certs" "/etc/launch-server-tls/ca.crt") }}{{ end -}}
{{- end -}}
{{- with .Values.rootPath }}{{ $args = concat $args (list "--root-path" .) }}{{ end -}}
{{- with .Values.otlpTracesEndpoint }}{{ $args = concat $args (list "--otlp-traces-endpoint" .) }}{{ end -}}
{{- with .Values.startupTimeout }}{{ $args = concat $args (list "--startup-timeout" (int .)) }}{{ end -}}
{{- $args = concat $args (list "--shutdown-delay" (int .Values.shutdownDelay)) -}}
{{ concat $args (list "--shutdown-timeout" (int .Values.shutdownTimeout)) .Values.args | toStrings | toJson }}
{{- end -}}

{{- define "launch-server.podTemplate" -}}
{{- $gpus := int .Values.gpus -}}
{{- $volumes := dict "root" . "volumes" "launch-server.serverVolumes" -}}
{{- $scheme := ternary "" ", scheme: HTTPS" (empty (.Values.tls).secret) -}}
{{- $annotations := merge (include "launch-server.modelsAnnotation" . | fromYaml) (.Values.podAnnotations | default dict) -}}
{{- if and $scheme (hasKey $annotations "prometheus.io/scrape") -}}
{{- $annotations = merge $annotations (dict "prometheus.io/scheme" "https") -}}
{{- end -}}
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
    llm-d.ai/engine-type: sglang # the endpoint picker then reads SGLang's metric names
    inference.networking.k8s.io/engine-type: sglang # older endpoint pickers read this label
    {{- end }}
    {{- with .Values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  terminationGracePeriodSeconds: {{ add .Values.shutdownDelay .Values.shutdownTimeout 10 }} # --shutdown-delay, --shutdown-timeout, and time to exit
  {{- include "launch-server.podSettings" . | nindent 2 }}
  {{- range $key := list "topologySpreadConstraints" "runtimeClassName" "resourceClaims" "initContainers" }}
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
        {{- if and (include "launch-server.nodeCacheClaim" .) (ne .Values.model.source "volume") }}
        - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: /node-cache/models}
        {{- else if has .Values.model.source (list "hub" "volume") }}
        - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: /models}
        {{- end }}
        - {name: LAUNCH_SERVER_CACHE_DIR, value: {{ ternary "/node-cache/kernels" "/cache" (eq .Values.cache.type "node") }}}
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
        httpGet: {path: /readyz, port: http{{ $scheme }}}
        periodSeconds: 1
        failureThreshold: {{ add (include "launch-server.startupTimeout" .) 30 }} # longer than --startup-timeout, so that the server can log which phase was stuck
      readinessProbe:
        httpGet: {path: /readyz, port: http{{ $scheme }}}
        periodSeconds: 1
        failureThreshold: 3
      livenessProbe:
        httpGet: {path: /livez, port: http{{ $scheme }}}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 3
      resources:
        {{- toYaml $resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: {{ ne .Values.cache.type "image" }}
        capabilities: {drop: [ALL]{{ if (.Values.rdma).ipcLock }}, add: [IPC_LOCK]{{ end }}}
      {{- with .Values.lifecycle }}
      lifecycle:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with include "launch-server.volumeMounts" $volumes }}
      {{- . | nindent 6 }}
      {{- end }}
    {{- with .Values.sidecars }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with include "launch-server.podVolumes" $volumes }}
  {{- . | nindent 2 }}
  {{- end }}
{{- end -}}
