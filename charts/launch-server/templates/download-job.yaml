{{- if and (eq .Values.model.source "volume") .Values.volume.download -}}
# Fills the model volume, so that no pod waits for the hub while it holds a GPU.
apiVersion: batch/v1
kind: Job
{{ include "launch-server.job" (dict "root" . "name" "download") }}
      containers:
        - name: download
          {{- include "launch-server.command" . | nindent 10 }}
          args:
            {{- $args := include "launch-server.modelArgs" . | fromJsonArray }}
            {{- concat $args (list "--download-only" "--verify-checksums") .Values.args | toYaml | nindent 12 }}
          env:
            - {name: LAUNCH_SERVER_DOWNLOAD_DIR, value: /models}
            {{- include "launch-server.moreEnv" (dict "root" . "hub" true) | replace "\n" "\n          " }}
          resources:
            {{- toYaml .Values.volume.downloadResources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- $volumes := dict "root" . "volumes" "launch-server.downloadVolumes" }}
          {{- include "launch-server.volumeMounts" $volumes | nindent 10 }}
      {{- include "launch-server.podVolumes" $volumes | nindent 6 }}
{{- end }}
