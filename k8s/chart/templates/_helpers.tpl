{{- define "trackyard.name" -}}
{{- ternary .Release.Name (printf "%s-trackyard" .Release.Name) (contains "trackyard" .Release.Name) | trunc 35 | trimSuffix "-" }}
{{- end }}

{{- define "trackyard.release" -}}
app.kubernetes.io/name: trackyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes root, role, and for experts a pool. */}}
{{- define "trackyard.selector" -}}
{{ include "trackyard.release" .root }}
app.kubernetes.io/component: {{ .role }}
{{- with .pool }}
pool: {{ . | quote }}
{{- end }}
{{- end }}

{{/* Takes the root, a suffix for the name, and further labels if any. */}}
{{- define "trackyard.metadata" -}}
{{- $root := first . -}}
name: {{ include "trackyard.name" $root }}{{ with index . 1 }}-{{ . }}{{ end }}
labels:
  {{- include "trackyard.release" $root | nindent 2 }}
  {{- range slice . 2 }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{- define "trackyard.image" -}}
image: {{ printf "%s:%s%s" .root.Values.image.repository (.root.Values.image.tag | default .root.Chart.AppVersion) (ternary "-cuda" "" (eq (.node.device | default "") "cuda")) | quote }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{- toYaml .node.resources | nindent 2 }}
{{- end }}

{{/* What every pod's spec has. */}}
{{- define "trackyard.pod" -}}
automountServiceAccountToken: false
{{- /* A Service named trackyard would set TRACKYARD_PORT, which is a flag. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
  {{- if and .root.Values.private.enabled .node.device }}
  supplementalGroups: [{{ int .root.Values.private.tpmGroup }}]
  {{- end }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .node "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- with $value }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "trackyard.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "trackyard.name" .)) }}
{{- end }}

{{/* The `job` that the Prometheus operator gives this release's series. */}}
{{- define "trackyard.job" -}}
job="{{ .Release.Namespace }}/{{ include "trackyard.name" . }}"
{{- end }}

{{/* The pools by name, with their defaults. */}}
{{- define "trackyard.pools" -}}
{{- $pools := dict }}
{{- range .Values.expertPools }}
{{- if hasKey $pools .name }}{{ fail (printf "two expertPools are named %s" .name) }}{{ end }}
{{- $pool := mergeOverwrite (deepCopy $.Values.experts) . }}
{{- if eq (toString $pool.drainSeconds) "auto" }}
{{- $limit := toString $pool.resources.limits.memory }}
{{- $unit := regexFind "[kKMGT]?i?$" $limit }}
{{- $power := get (dict "" 0 "k" 1 "K" 1 "M" 2 "G" 3 "T" 4) (trimSuffix "i" $unit) }}
{{- $bytes := trimSuffix $unit $limit | float64 }}
{{- range until $power }}{{ $bytes = mulf $bytes 1024 }}{{ end }}
{{- /* The hand-over has no limit, so this estimate only paces autoscaling. */}}
{{- $_ := set $pool "drainsFreely" true }}
{{- $_ := set $pool "drainSeconds" (divf $bytes 64e6 | add 60) }}
{{- end }}
{{- $_ := set $pools .name $pool }}
{{- end }}
{{- toYaml $pools }}
{{- end }}
