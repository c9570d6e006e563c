{{- /* Refuses values that would give a pod which Kubernetes cannot start. */ -}}
{{- $pod := (include "launch-server.podTemplate" . | fromYaml).spec -}}
{{- $volumes := list -}}
{{- range $pod.volumes -}}
{{- if has .name $volumes }}{{ fail (printf "Two volumes are named %q. Rename the one in extraVolumes." .name) }}{{ end -}}
{{- $volumes = append $volumes .name -}}
{{- end -}}
{{- $claims := list -}}
{{- range $pod.resourceClaims }}{{ $claims = append $claims .name }}{{ end -}}

{{- $containers := list -}}
{{- range concat $pod.containers ($pod.initContainers | default list) -}}
{{- $name := .name -}}
{{- if has $name $containers }}{{ fail (printf "Two containers are named %q. Rename one." $name) }}{{ end -}}
{{- $containers = append $containers $name -}}
{{- $paths := list -}}
{{- range .volumeMounts -}}
{{- if not (has .name $volumes) -}}
{{ fail (printf "The container %q mounts the volume %q, which the pod does not have. Add it to extraVolumes." $name .name) }}
{{- end -}}
{{- if has (clean .mountPath) $paths -}}
{{ fail (printf "The container %q mounts two volumes at %s. Choose another mountPath." $name .mountPath) }}
{{- end -}}
{{- $paths = append $paths (clean .mountPath) -}}
{{- end -}}
{{- range (.resources).claims -}}
{{- if not (has .name $claims) -}}
{{ fail (printf "The container %q uses the claim %q. Add it to resourceClaims." $name .name) }}
{{- end -}}
{{- end -}}
{{- $user := dict -}}
{{- range list $pod.securityContext .securityContext -}}
{{- range $key, $value := . }}{{ $_ := set $user $key $value }}{{ end -}}
{{- end -}}
{{- if and $user.runAsNonRoot (eq (toString $user.runAsUser) "0") -}}
{{ fail (printf "The container %q has runAsUser: 0, so it also needs runAsNonRoot: false." $name) }}
{{- end -}}
{{- end -}}

{{- range .Values.extraVolumeMounts -}}
{{- $isExtra := false -}}
{{- $name := .name -}}
{{- range $.Values.extraVolumes }}{{ $isExtra = or $isExtra (eq .name $name) }}{{ end -}}
{{- if not $isExtra -}}
{{ fail (printf "extraVolumeMounts may name only extraVolumes, because the Jobs get both. %q is not one." $name) }}
{{- end -}}
{{- end -}}
{{- range .Values.sidecars -}}
{{- range .ports -}}
{{- if eq (int .containerPort) 30000 }}{{ fail "The server listens on port 30000, so give the sidecar another." }}{{ end -}}
{{- end -}}
{{- end -}}
