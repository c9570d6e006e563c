{{- if .Values.cache.compileFor -}}
{{- $isOnVolume := eq .Values.model.source "volume" -}}
{{- /* The download Job may not have finished, so this Job asks the hub for the model's config and headers. */ -}}
{{- $hub := or (eq .Values.model.source "hub") (and $isOnVolume .Values.volume.download) -}}
# Compiles the model's kernels into the cache volume, so that no pod does so while it holds a GPU.
apiVersion: batch/v1
kind: Job
{{ include "launch-server.job" (dict "root" . "name" "kernels") }}
      containers:
        - name: compile
          {{- include "launch-server.command" . | nindent 10 }}
          args:
            {{- $job := concat (list "--cuda-arch") .Values.cache.compileFor (list "--warm-cache") }}
            {{- concat (include "launch-server.loadArgs" . | fromJsonArray) $job .Values.args | toStrings | toYaml | nindent 12 }}
          env:
            - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: {{ ternary "/models" "/tmp/models" (and $isOnVolume (not $hub)) }}}
            - {name: LAUNCH_SERVER_CACHE_DIR, value: /cache}
            {{- if and $isOnVolume (not $hub) }}
            - {name: HF_HUB_OFFLINE, value: "1"}
            {{- end }}
            {{- include "launch-server.moreEnv" (dict "root" . "hub" $hub) | replace "\n" "\n          " }}
          resources:
            {{- toYaml .Values.cache.compileResources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- $volumes := dict "root" . "volumes" "launch-server.kernelsVolumes" }}
          {{- include "launch-server.volumeMounts" $volumes | nindent 10 }}
      {{- include "launch-server.podVolumes" $volumes | nindent 6 }}
{{- end }}
