{{- if (.Values.nodeCache).path -}}
{{- $claim := include "launch-server.nodeCacheClaim" . -}}
# Every node matches this volume, so a pod gets the folder of the node that it runs on. Unlike
# hostPath, the restricted Pod Security standard allows the claim, and the kubelet applies fsGroup.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ .Release.Namespace }}.{{ $claim }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
spec:
  local: {path: {{ quote .Values.nodeCache.path }}}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/os, operator: Exists}
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi} # Kubernetes requires a size, but does not enforce it
  storageClassName: ""
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: {{ quote .Release.Namespace }}, name: {{ $claim }}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
spec:
  volumeName: {{ .Release.Namespace }}.{{ $claim }}
  accessModes: [ReadWriteMany]
  storageClassName: ""
  resources:
    requests: {storage: 1Gi}
{{- end }}
