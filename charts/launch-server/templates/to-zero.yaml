{{- if eq .Values.autoscaling.mode "to-zero" -}}
{{- $settings := .Values.autoscaling.toZero -}}
{{- $proxy := printf "%s-proxy.%s" (include "launch-server.name" .) .Release.Namespace -}}
# This needs KEDA and its HTTP add-on, 0.14 or later. A Service sends nothing to an unready pod,
# so clients call this proxy, which holds their requests until a pod is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "launch-server.name" . }}-proxy
  namespace: {{ quote .Release.Namespace }}
spec:
  type: ExternalName
  externalName: keda-add-ons-http-interceptor-proxy.{{ $settings.kedaNamespace }}.svc.cluster.local
  ports:
    - {name: http, port: 8080}
---
apiVersion: http.keda.sh/v1beta1
kind: InterceptorRoute
metadata:
  name: {{ include "launch-server.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
spec:
  target: {service: {{ include "launch-server.name" . }}, port: {{ int .Values.service.port }}}
  rules:
    # KEDA has one routing table for the cluster, so each name must include the namespace above.
    - hosts:
        {{- range concat (list $proxy (print $proxy ".svc") (print $proxy ".svc.cluster.local")) ($settings.hosts | default list) | uniq }}
        - {{ quote . }}
        {{- end }}
  scalingMetric:
    concurrency: {targetValue: {{ int .Values.autoscaling.running }}}
  timeouts:
    readiness: 10m # long enough to add a node and pull the image
    responseHeader: 10m # without streaming, the header follows the last token
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "launch-server.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    {{- include "launch-server.scaleTarget" . | nindent 4 }}
  minReplicaCount: 0
  maxReplicaCount: {{ int .Values.autoscaling.maxReplicas }}
  cooldownPeriod: {{ int $settings.idleSeconds }}
  triggers:
    - type: external-push
      metadata:
        scalerAddress: keda-add-ons-http-external-scaler.{{ $settings.kedaNamespace }}:9090
        interceptorRoute: {{ include "launch-server.name" . }}
{{- end }}
