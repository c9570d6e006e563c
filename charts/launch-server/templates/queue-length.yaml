{{- if eq .Values.autoscaling.mode "queue-length" -}}
# This needs Prometheus, and an adapter that serves these gauges on the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "launch-server.name" . }}
  labels:
    {{- include "launch-server.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    {{- include "launch-server.scaleTarget" . | nindent 4 }}
  minReplicas: {{ int .Values.autoscaling.queueLength.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: launch_server_requests_queued}
        target: {type: AverageValue, averageValue: "{{ int .Values.autoscaling.queueLength.queued }}"}
    # A busy pod that keeps up has an empty queue. This metric stops the autoscaler from removing it.
    - type: Pods
      pods:
        metric: {name: launch_server_requests_running}
        target: {type: AverageValue, averageValue: "{{ int .Values.autoscaling.running }}"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
{{- end }}
