{{- /* Refuses values that would give the server a command line with which it cannot start. */ -}}
{{- $table := .Files.Get "files/flags.json" | fromJson -}}
{{- $model := .Values.model -}}
{{- $fromArgs := include "launch-server.readFlags" (dict "table" $table "args" .Values.args) | fromJson -}}
{{- $envArgs := include "launch-server.envArgs" (dict "table" $table "root" .) | fromJsonArray -}}
{{- $fromEnv := include "launch-server.readFlags" (dict "table" $table "args" $envArgs) | fromJson -}}

{{- $exits := "the server would exit instead of serving" -}}
{{- $neverSet := dict
  "--port" "set service.port"
  "--ssl-certfile" "set tls.secret, so that the probes use HTTPS too"
  "--ssl-keyfile" "set tls.secret"
  "--ssl-ca-certs" "set tls.verifyClients"
  "--prefix-cache-dir" "set prefixCache.type"
  "--prefix-cache-gb" "set prefixCache.limitGb"
  "--nnodes" "set nodes"
  "--node-rank" "set nodes"
  "--dry-run" $exits
  "--download-only" $exits
  "--warm-cache" $exits
  "--cuda-arch" "set cache.compileFor"
-}}
{{- $notInArgs := dict
  "--host" "the Service expects all addresses"
  "--root-path" "set rootPath"
  "--otlp-traces-endpoint" "set otlpTracesEndpoint"
  "--api-key" "set secret.apiKey"
  "--admin-api-key" "set secret.adminApiKey"
  "--startup-timeout" "set startupTimeout"
  "--shutdown-delay" "set shutdownDelay"
  "--shutdown-timeout" "set shutdownTimeout"
  "--dist-init-addr" "set nodes"
-}}
{{- range $flag, $remedy := merge $notInArgs $neverSet -}}
{{- if get $fromArgs $flag }}{{ fail (printf "Leave %s out of args: %s." $flag $remedy) }}{{ end -}}
{{- end -}}
{{- range $flag, $remedy := $neverSet -}}
{{- if and (get $fromEnv $flag) (ne (printf "%s=%s" $flag (first (get $fromEnv $flag))) "--port=30000") -}}
{{ fail (printf "Leave LAUNCH_SERVER_%s out of env: %s." (trimPrefix "--" $flag | upper | replace "-" "_") $remedy) }}
{{- end -}}
{{- end -}}
{{- if regexMatch "^(127\\.|localhost$|::1$)" (get $fromEnv "--host" | default (list "") | first) -}}
{{ fail "Leave LAUNCH_SERVER_HOST out of env: the probes cannot reach a server on loopback." }}
{{- end -}}

{{- /* Merge the settings as the server does: flags override variables, which override the preset. */ -}}
{{- $ownConfig := or (get $fromArgs "--config") (and (not $model.preset) (get $fromEnv "--config")) -}}
{{- $presetArgs := ternary list (get $table.presets $model.preset | default list) (not (empty $ownConfig)) -}}
{{- $flags := dict -}}
{{- range list $presetArgs $envArgs (include "launch-server.serverArgs" . | fromJsonArray) -}}
{{- range $flag, $values := include "launch-server.readFlags" (dict "table" $table "args" .) | fromJson -}}
{{- $_ := set $flags $flag $values -}}
{{- end -}}
{{- end -}}
{{- $_ := set $flags "--config" $ownConfig -}}
{{- with .Values.secret.apiKey }}{{ $_ := set $flags "--api-key" (list .) }}{{ end -}}
{{- with .Values.secret.adminApiKey }}{{ $_ := set $flags "--admin-api-key" (list .) }}{{ end -}}

{{- /* Collect each model's path by its name. */ -}}
{{- $entries := .Values.models | default list -}}
{{- if and $entries (or (get $flags "--models") $ownConfig) -}}
{{ fail "models becomes the server's config file, so leave --models and --config out of args and env." }}
{{- end -}}
{{- range get $flags "--models" | default list -}}
{{- $parts := regexSplit "=" . 2 -}}
{{- if not (regexMatch "^[^=]+=.|^\\$\\(" .) }}{{ fail "--models takes NAME=PATH for each model." }}{{ end -}}
{{- $entries = append $entries (dict "name" (first $parts) "path" (last $parts)) -}}
{{- end -}}
{{- $paths := dict -}}
{{- range $entries -}}
{{- if hasKey $paths .name }}{{ fail (printf "Two models are named %q. Rename one." .name) }}{{ end -}}
{{- $_ := set $paths .name .path -}}
{{- $entryArgs := include "launch-server.entryArgs" (dict "table" $table "entry" .) | fromJsonArray -}}
{{- $_ := include "launch-server.readFlags" (dict "table" $table "args" $entryArgs) -}}
{{- end -}}
{{- if $entries -}}
{{- if or $model.preset (get $flags "--model-path") -}}
{{ fail "A preset or a path names one model. To serve several, set model.preset and model.path to \"\"." }}
{{- end -}}
{{- if and (get $flags "--revision") (gt (len $entries) 1) -}}
{{ fail "model.revision cannot apply to several models. Give each entry of models its own revision." }}
{{- end -}}
{{- $_ := set $flags "--models" (keys $paths) -}}
{{- else if not (or (get $flags "--model-path") $ownConfig) -}}
{{ fail "Set model.path or model.preset, or list several models in models." }}
{{- end -}}
{{- include "launch-server.checkCombinations" $flags -}}

{{- $where := ternary "each model's path" "model.path" (not (empty $entries)) -}}
{{- range values $paths | default (get $flags "--model-path") | default list -}}
{{- if not (contains "$(" .) -}}
{{- $isUrl := regexMatch "^(s3|gs|az)://" . -}}
{{- $isMounted := regexMatch "^/models(/|$)" . -}}
{{- if and (eq $model.source "bucket") (not $isUrl) -}}
{{ fail (printf "model.source is bucket, so %s must begin with s3://, gs:// or az://." $where) }}
{{- end -}}
{{- if and (contains "://" .) (not (regexMatch "^(s3|gs|az)://[A-Za-z0-9_.-]+(/[^/?]+)*/*$" .)) -}}
{{ fail "A model's URL must begin with s3://, gs:// or az:// and a bucket's name, and hold no password or query." }}
{{- end -}}
{{- if and (eq $model.source "hub") $isUrl (or $entries $model.path) -}}
{{ fail "A model is in a bucket, so set model.source to bucket." }}
{{- end -}}
{{- if and (eq $model.source "image") (not $isMounted) -}}
{{ fail (printf "model.source is image, so %s must be /models or a folder in it." $where) }}
{{- end -}}
{{- if and $isMounted (ne $model.source "image") (or (ne $model.source "volume") $.Values.volume.download) -}}
{{ fail "A model is a folder in /models, so set model.source to image, or set it to volume and volume.download to false." }}
{{- end -}}
{{- end -}}
{{- end -}}

{{- $gpus := mul .Values.nodes .Values.gpus -}}
{{- $device := get $flags "--device" | default (list "auto") | first | lower -}}
{{- $ranks := get $flags "--tp-size" | default (list "1") | first | int -}}
{{- $tag := toString .Values.image.tag -}}
{{- if and (eq $device "cuda") (regexMatch "(^|-)cpu(-slim)?$" $tag) -}}
{{ fail "The server would use CUDA, which needs the cuda image. To serve on the CPU, set gpus to 0." }}
{{- end -}}
{{- if and (eq $device "cpu") .Values.cache.compileFor -}}
{{ fail "cache.compileFor compiles GPU kernels, but the preset or args choose the CPU. Set gpus above 0, and choose a GPU." }}
{{- end -}}
{{- if and .Values.cache.compileFor (contains "native" (get $flags "--attention-backend" | toString | lower)) -}}
{{ fail "cache.compileFor compiles the triton backend's kernels, so leave --attention-backend out." }}
{{- end -}}
{{- $isVerified := or (get $flags "--verify-checksums") (and (eq $model.source "volume") .Values.volume.download) -}}
{{- if and $isVerified (contains "dummy" (get $flags "--load-format" | toString | lower)) -}}
{{ fail "--load-format dummy has no files to verify, so it cannot be used with --verify-checksums or volume.download." }}
{{- end -}}
{{- if or (mod $ranks .Values.nodes) (and $gpus (ne $device "cpu") (gt $ranks $gpus)) -}}
{{ fail "--tp-size must be a multiple of nodes, with a GPU for each rank. Leave it out, and set gpus and nodes." }}
{{- end -}}
{{- if and (gt $ranks 1) (hasSuffix "cpu-slim" $tag) -}}
{{ fail "The cpu-slim image has no torch, which several ranks need: choose another image.tag." }}
{{- end -}}
