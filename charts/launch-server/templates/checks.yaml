{{- /* Refuses combinations of values that the schema cannot rule out. */ -}}
{{- $model := .Values.model -}}
{{- if ne (eq $model.source "image") (not (empty ($model.image).reference)) -}}
{{ fail "To mount the model from an image, set both model.source: image and model.image.reference." }}
{{- end -}}
{{- if and (eq $model.source "image") $model.revision -}}
{{ fail "An image has no revisions. Leave model.revision out, and put a digest in model.image.reference." }}
{{- end -}}
{{- if and (eq $model.source "image") (semverCompare "<1.31.0-0" .Capabilities.KubeVersion.Version) -}}
{{ fail (printf "Kubernetes %s has no image volumes. Choose another model.source." .Capabilities.KubeVersion.Version) }}
{{- end -}}
{{- $prefixes := include "launch-server.prefixCacheType" . -}}
{{- $hasNodeCache := include "launch-server.nodeCacheClaim" . -}}
{{- $needsNodeCache := or (eq .Values.cache.type "node") (eq $prefixes "node") -}}
{{- if and (.Values.nodeCache).path .Values.nodeCache.existingClaim -}}
{{ fail "Set only one of nodeCache.path and nodeCache.existingClaim." }}
{{- end -}}
{{- if and $needsNodeCache (not $hasNodeCache) -}}
{{ fail "A cache of type node needs nodeCache.path or nodeCache.existingClaim." }}
{{- end -}}
{{- if and $hasNodeCache (not $needsNodeCache) (has $model.source (list "volume" "image")) -}}
{{ fail "Nothing would use nodeCache, because the pods download no model. Set cache.type or prefixCache.type to node." }}
{{- end -}}
{{- if ne (eq $prefixes "bucket") (not (empty (.Values.prefixCache).url)) -}}
{{ fail "To save prefixes in a bucket, set both prefixCache.type: bucket and prefixCache.url." }}
{{- end -}}
{{- if and (.Values.prefixCache).existingClaim (ne $prefixes "volume") -}}
{{ fail "prefixCache.existingClaim needs prefixCache.type: volume." }}
{{- end -}}
{{- if and (not (.Values.tls).secret) (or (.Values.tls).verifyClients .Values.serviceMonitor.tlsConfig) -}}
{{ fail "tls.verifyClients and serviceMonitor.tlsConfig need tls.secret." }}
{{- end -}}
{{- if and (.Values.tls).secret (eq .Values.autoscaling.mode "to-zero") -}}
{{ fail "With autoscaling.mode: to-zero, KEDA's proxy calls the pods over plain HTTP. Leave tls.secret out, and end TLS at your ingress." }}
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
