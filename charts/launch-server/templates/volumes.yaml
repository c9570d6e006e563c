{{- $claims := list -}}
{{- if eq .Values.model.source "volume" }}{{ $claims = append $claims (list "models" .Values.volume) }}{{ end -}}
{{- if eq .Values.cache.type "volume" }}{{ $claims = append $claims (list "cache" .Values.cache) }}{{ end -}}
{{- if eq (include "launch-server.prefixCacheType" .) "volume" }}{{ $claims = append $claims (list "prefixes" .Values.prefixCache) }}{{ end -}}
{{- range $claims }}
{{- $claim := last . }}
{{- if not $claim.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "launch-server.name" $ }}-{{ first . }}
  labels:
    {{- include "launch-server.labels" $ | nindent 4 }}
spec:
  accessModes: [{{ $claim.accessMode | default "ReadWriteMany" }}]
  {{- with $claim.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ required "Set the size of each volume." $claim.size }}
{{- end }}
{{- end }}
