{{- /* Each query gives a number of pods, and KEDA takes the largest. */}}
{{- define "trackyard.scaledObject" }}
{{- $monitoring := .root.Values.monitoring }}
{{- if not $monitoring.enabled }}{{ fail "autoscaling needs monitoring.enabled" }}{{ end }}
{{- if gt (int .min) (int .max) }}{{ fail (print "the autoscaling of " .suffix " has min over max") }}{{ end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "trackyard.metadata" (list .root .suffix) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "trackyard.name" .root }}-{{ .suffix }}}
  minReplicaCount: {{ mul .min .step }}
  maxReplicaCount: {{ mul .max .step }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: {{ .step }}, periodSeconds: {{ min 1800 (add .drainSeconds 60) }}}
  triggers:
    {{- range $name, $query := .queries }}
    - type: prometheus
      name: {{ $name }}
      metadata:
        serverAddress: {{ required "autoscaling needs monitoring.prometheusUrl" $monitoring.prometheusUrl | quote }}
        query: {{ replace "JOB" (include "trackyard.job" $.root) $query | quote }}
        threshold: "1"
        {{- /* No data is then an error, which scales nothing down. */}}
        ignoreNullValues: "false"
    {{- end }}
{{- end }}

{{- with .Values.tracks.autoscaling }}
{{- if .enabled }}
{{- $queue := printf "%v * ceil(sum(trackyard_num_requests_running{JOB} + trackyard_num_requests_waiting{JOB}) / %v)" $.Values.model.tracks .sequencesPerGroup }}
{{- include "trackyard.scaledObject" (dict "root" $ "suffix" "track" "min" .min "max" .max "step" $.Values.model.tracks "drainSeconds" $.Values.tracks.drainSeconds "queries" (dict "queue" $queue)) }}
{{- end }}
{{- end }}

{{- /* Only memory that stays is counted on: not that of spot pools, or of others that may shrink. */}}
{{- $pools := include "trackyard.pools" . | fromYaml }}
{{- $steady := list }}
{{- range $name, $pool := $pools }}
{{- if not (or $pool.preemptible $pool.autoscaling.enabled) }}{{ $steady = append $steady $name }}{{ end }}
{{- end }}
{{- range $name, $pool := $pools }}
{{- with $pool.autoscaling }}
{{- if .enabled }}
{{- $busy := printf `sum(rate(trackyard_expert_busy_seconds_total{JOB,pool="%s"}[2m])) / %v` $name .busy }}
{{- $others := printf `sum(trackyard_expert_memory_bytes{JOB,pool=~"%s"}) or vector(0)` (join "|" $steady) }}
{{- $floor := printf `ceil(clamp_min(1.05 * max(trackyard_wanted_shard_bytes{JOB}) - (%s), 0) / min(trackyard_expert_memory_bytes{JOB,pool="%s"}))` $others $name }}
{{- include "trackyard.scaledObject" (dict "root" $ "suffix" (print "expert-" $name) "min" .min "max" .max "step" 1 "drainSeconds" $pool.drainSeconds "queries" (dict "busy" $busy "memory" $floor)) }}
{{- end }}
{{- end }}
{{- end }}
