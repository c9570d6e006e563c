{{/* These templates read flags as the server does. `make manifests` writes their table, files/flags.json. */}}

{{/* Fails unless the flag `typed`, whose entry in the table is `row`, accepts `value`. The message leaves the value out, because it may be a secret. */}}
{{- define "launch-server.checkValue" -}}
{{- $isValid := and .row.pattern (regexMatch (printf "(?is)^(%s)$" .row.pattern) .value) -}}
{{- if regexMatch "^[+-]?[0-9.]+$" .value -}}
{{- if and (hasKey .row "low") (lt (float64 .value) (float64 .row.low)) }}{{ $isValid = false }}{{ end -}}
{{- if and (hasKey .row "high") (gt (float64 .value) (float64 .row.high)) }}{{ $isValid = false }}{{ end -}}
{{- end -}}
{{- /* Kubernetes fills in a $(VARIABLE) later, so its value is unknown here. */ -}}
{{- if not (or $isValid (has (lower .value) (.row.synonyms | default list)) (contains "$(" .value)) -}}
{{ fail (printf "The server would refuse this value of %s. %s" .typed .row.advice) }}
{{- end -}}
{{- end -}}

{{/*
Renders the command line `args` as a JSON object, from each flag's main name to its values.
A switch that is off has no values. `table` is the content of files/flags.json.
*/}}
{{- define "launch-server.readFlags" -}}
{{- $table := .table.flags -}}
{{- /* First group each flag with the words that follow it. */ -}}
{{- $groups := list (dict "typed" "--" "words" list) -}}
{{- range .args -}}
{{- if regexMatch "^-[^0-9. =][^ =]*(=|$)" . -}}
{{- $parts := regexSplit "=" (regexReplaceAll "^-O([^=])" . "-O=${1}") 2 -}}
{{- $groups = append $groups (dict "typed" (first $parts) "values" (rest $parts) "words" list) -}}
{{- else -}}
{{- $_ := set (last $groups) "words" (append (last $groups).words .) -}}
{{- end -}}
{{- end -}}

{{- $flags := dict -}}
{{- $models := list -}}
{{- range $groups -}}
{{- $typed := .typed -}}
{{- $values := .values -}}
{{- $words := .words -}}
{{- if ne $typed "--" -}}
{{- $name := replace "_" "-" $typed -}}
{{- $row := get $table $name -}}
{{- $positive := get $table (regexReplaceAll "^--no-" $name "--") | default dict -}}
{{- if and (not $row) (not $values) (has $positive.takes (list "none" "boolean")) -}}
{{- $row = $positive -}}
{{- $values = list "false" -}}
{{- end -}}
{{- if not $row -}}
{{ fail (printf "The server has no flag %s. See docs/reference/settings.md." $typed) }}
{{- end -}}
{{- if not $values -}}
{{- if or (eq $row.takes "none") (and (eq $row.takes "boolean") (not (has (first $words | toString | lower) (list "true" "false")))) -}}
{{- $values = list "true" -}}
{{- else if not $words -}}
{{ fail (printf "%s needs a value." $typed) }}
{{- else if eq $row.takes "many" -}}
{{- $values = $words -}}
{{- $words = list -}}
{{- else -}}
{{- $values = list (first $words) -}}
{{- $words = rest $words -}}
{{- end -}}
{{- end -}}
{{- range $values }}{{ include "launch-server.checkValue" (dict "typed" $typed "row" $row "value" .) }}{{ end -}}
{{- $_ := set $flags $row.name (ternary list $values (has (first $values | lower) ($row.off | default list))) -}}
{{- end -}}
{{- $models = concat $models $words -}}
{{- end -}}

{{- /* A word that belongs to no flag names the model. */ -}}
{{- with concat $models (get $flags "--model-path" | default list) | uniq -}}
{{- if gt (len .) 1 -}}
{{ fail (printf "The server would take both %q and %q for the model. In args, a switch takes no value." (first .) (last .)) }}
{{- end -}}
{{- $_ := set $flags "--model-path" . -}}
{{- end -}}
{{ toJson $flags }}
{{- end -}}

{{/* Renders the server's variables in `env` as a JSON list of flags. `root` is the chart's context. */}}
{{- define "launch-server.envArgs" -}}
{{- $args := list -}}
{{- range .root.Values.env -}}
{{- $flag := trimPrefix "LAUNCH_SERVER_" .name | lower | replace "_" "-" | printf "--%s" -}}
{{- if and (hasPrefix "LAUNCH_SERVER_" .name) (hasKey $.table.flags $flag) (or .value .valueFrom) -}}
{{- $args = append $args (printf "%s=%s" $flag (.value | default (printf "$(%s)" .name) | toString)) -}}
{{- end -}}
{{- end -}}
{{ toJson $args }}
{{- end -}}

{{/* Renders one entry of `models` as a JSON list of flags, and fails on a setting that a model cannot have. */}}
{{- define "launch-server.entryArgs" -}}
{{- $args := list -}}
{{- range $key, $value := omit .entry "name" "path" -}}
{{- $flag := replace "_" "-" $key | printf "--%s" -}}
{{- if not (hasKey $.table.perModel (get $.table.flags $flag | default (dict "name" "")).name) -}}
{{ fail (printf "%s is not a setting of one model. Put settings for the whole server in args." $key) }}
{{- end -}}
{{- if kindIs "string" $value -}}
{{- $args = append $args (printf "%s=%s" $flag $value) -}}
{{- else if not (kindIs "invalid" $value) -}}
{{- $args = append $args (printf "%s=%s" $flag (toJson $value)) -}}
{{- end -}}
{{- end -}}
{{ toJson $args }}
{{- end -}}

{{/* Fails if two of these settings, as `readFlags` renders them, cannot be used together. */}}
{{- define "launch-server.checkCombinations" -}}
{{- $flags := . -}}
{{- range list
  (list "--dequantize" "--quantization")
  (list "--mem-fraction-static" "--gpu-memory-utilization")
  (list "--enable-admin-routes" "--api-key")
  (list "--enable-admin-routes" "--admin-api-key")
  (list "--is-embedding" "--speculative-algorithm")
  (list "--is-embedding" "--speculative-draft-model-path")
  (list "--models" "--served-model-name")
  (list "--prefix-cache-dir" "--disable-radix-cache")
-}}
{{- if and (get $flags (first .)) (get $flags (last .)) -}}
{{ fail (printf "The server would get both %s and %s, which cannot be used together." (first .) (last .)) }}
{{- end -}}
{{- end -}}
{{- $adapters := list "--enable-lora" "--lora-paths" "--models" -}}
{{- range $flag, $needed := dict
  "--max-loras-per-batch" $adapters
  "--max-lora-rank" $adapters
  "--max-loaded-loras" $adapters
  "--lora-target-modules" $adapters
  "--lora-modules-to-save" $adapters
  "--max-loaded-models" (list "--models")
  "--speculative-num-draft-tokens" (list "--speculative-algorithm" "--speculative-draft-model-path" "--draft-model-idx")
-}}
{{- $isMet := get $flags "--config" -}}
{{- range $needed }}{{ $isMet = or $isMet (get $flags .) }}{{ end -}}
{{- if and (get $flags $flag) (not $isMet) -}}
{{ fail (printf "%s needs %s." $flag (first $needed)) }}
{{- end -}}
{{- end -}}
{{- $sizes := list -}}
{{- range list "--context-length" "--max-total-tokens" -}}
{{- $text := get $flags . | default (list "0") | first -}}
{{- $unit := get (dict "k" 1000 "m" 1000000 "K" 1024 "M" 1048576) (trunc -1 $text) | default 1 -}}
{{- $sizes = append $sizes (mulf (float64 (trimAll "kmKM" $text)) $unit) -}}
{{- end -}}
{{- if and (last $sizes) (gt (first $sizes) (last $sizes)) -}}
{{ fail "--context-length does not fit the KV pool: raise --max-total-tokens, which a preset may have set." }}
{{- end -}}
{{- end -}}
