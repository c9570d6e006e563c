{{- /* Refuses combinations of values that the schema cannot rule out. */ -}}
{{- $model := .Values.model -}}
{{- $isUrl := regexMatch "^(s3|gs|az)://" $model.path -}}
{{- if not (or $model.preset $model.path) -}}
{{ fail "Set model.path or model.preset." }}
{{- end -}}
{{- if and (eq $model.source "bucket") (not $isUrl) -}}
{{ fail "model.source is bucket, so model.path must begin with s3://, gs:// or az://." }}
{{- end -}}
{{- if and (eq $model.source "hub") $isUrl -}}
{{ fail "model.path is in a bucket, so set model.source to bucket." }}
{{- end -}}
{{- if and (hasPrefix "/models" $model.path) (or (ne $model.source "volume") .Values.volume.download) -}}
{{ fail "model.path is a folder on a volume, so set model.source to volume and volume.download to false." }}
{{- end -}}
{{- if and (ne .Values.autoscaling.mode "none") (not (kindIs "invalid" .Values.replicas)) -}}
{{ fail "Leave replicas unset with autoscaling, or each upgrade would undo the autoscaler's choice." }}
{{- end -}}
{{- if and .Values.inferencePool.enabled (not .Values.inferencePool.endpointPicker.name) -}}
{{ fail "Set inferencePool.endpointPicker.name to the endpoint picker's Service." }}
{{- end -}}
{{- if and (hasSuffix "-tp2" $model.preset) (lt (mul .Values.nodes .Values.gpus) 2) -}}
{{ fail (printf "%s needs two GPUs: set gpus or nodes." $model.preset) }}
{{- end -}}
{{- if and (hasSuffix "cpu-slim" (toString .Values.image.tag)) (or (gt (int .Values.gpus) 0) (gt (int .Values.nodes) 1)) -}}
{{ fail "The cpu-slim image has no torch, which GPUs and several nodes need: set gpus to 0 and nodes to 1, or choose another image.tag." }}
{{- end -}}
{{- if or (hasKey (.Values.resources.limits | default dict) "nvidia.com/gpu") (hasKey (.Values.resources.requests | default dict) "nvidia.com/gpu") -}}
{{ fail "Leave nvidia.com/gpu out of resources: set gpus, which also starts a rank for each GPU." }}
{{- end -}}
{{- if and .Values.cache.compileFor (or (ne .Values.cache.type "volume") (eq (int .Values.gpus) 0)) -}}
{{ fail "cache.compileFor fills a volume with GPU kernels, so set cache.type to volume and gpus above 0." }}
{{- end -}}
{{- $user := .Values.podSecurityContext | default dict -}}
{{- if and (.Values.rdma).ipcLock (or $user.runAsNonRoot (ne (toString $user.runAsUser) "0")) -}}
{{ fail "Kubernetes gives an added capability only to root, so rdma.ipcLock needs podSecurityContext.runAsUser: 0 and runAsNonRoot: false. To keep another user, turn it off and lift the container runtime's memlock limit." }}
{{- end -}}
{{- $scaling := .Values.autoscaling -}}
{{- if and (eq $scaling.mode "queue-length") (lt (int $scaling.maxReplicas) (int $scaling.queueLength.minReplicas)) -}}
{{ fail "autoscaling.maxReplicas is below autoscaling.queueLength.minReplicas." }}
{{- end -}}
{{- if eq $scaling.mode "to-zero" -}}
{{- range $scaling.toZero.hosts -}}
{{- if not (and (contains "." .) (has $.Release.Namespace (splitList "." .))) -}}
{{ fail (printf "autoscaling.toZero.hosts has %q, which a release in another namespace could claim too, because KEDA has one routing table for the cluster. Use a name with %s as one of its dot-separated parts, or have your ingress rewrite the Host header to %s-proxy.%s." . $.Release.Namespace (include "launch-server.name" $) $.Release.Namespace) }}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if hasKey (.Values.podLabels | default dict) "app.kubernetes.io/name" -}}
{{ fail "Leave app.kubernetes.io/name out of podLabels: it selects the release's pods." }}
{{- end -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) -}}
{{ fail "The release's name is part of a Service's name, so it must begin with a letter and contain no dot." }}
{{- end -}}
{{- if gt (len (include "launch-server.name" .)) 40 -}}
{{ fail "The release's name is too long: together with launch-server, it may have at most 40 characters." }}
{{- end -}}

{{- $owned := dict
  "--host" "the Service expects all addresses"
  "--port" "set service.port"
  "--api-key" "set secret.apiKey"
  "--admin-api-key" "set secret.adminApiKey"
  "--startup-timeout" "set startupTimeout"
  "--shutdown-delay" "set shutdownDelay"
  "--shutdown-timeout" "set shutdownTimeout"
  "--nnodes" "set nodes"
  "--node-rank" "set nodes"
  "--dist-init-addr" "set nodes"
-}}
{{- range .Values.args -}}
{{- $flag := splitList "=" . | first | replace "_" "-" -}}
{{- with get $owned $flag -}}
{{ fail (printf "Leave %s out of args: %s." $flag .) }}
{{- end -}}
{{- end -}}
