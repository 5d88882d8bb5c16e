{{- $devices := dict }}
{{- range $name, $pool := include "trackyard.pools" . | fromYaml }}
{{- $_ := set $devices $pool.device true }}
---
{{ include "trackyard.deployment" (dict "root" $ "role" "expert" "pool" $name "suffix" (print "expert-" $name) "node" $pool "replicas" $pool.replicas "drainSeconds" $pool.drainSeconds) }}
{{- end }}
{{- if and (gt (len $devices) 1) (eq (toString .Values.model.weights) "bf16") (not .Values.allowMixedNumerics) }}
{{- fail "GPU and CPU expertPools round bf16 weights differently: choose other weights, or set allowMixedNumerics to accept answers that depend on the node" }}
{{- end }}
