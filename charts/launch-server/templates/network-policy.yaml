{{- if and (gt (int .Values.nodes) 1) .Values.networkPolicy.enabled -}}
# Traffic between nodes has no authentication or encryption, and Gloo and NCCL pick its ports at random.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "launch-server.name" . }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "launch-server.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 30000}
    - from:
        - podSelector:
            matchLabels:
              {{- include "launch-server.labels" . | nindent 14 }}
{{- end }}
