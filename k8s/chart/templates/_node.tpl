{{/* The variables that have a plain value. Takes what trackyard.deployment takes. */}}
{{- define "trackyard.settings" -}}
{{- $values := .root.Values }}
{{- $model := pick $values.model "name" "revision" "weights" "tracks" }}
{{- $identity := list $model $values.allowMixedNumerics }}
{{- with $values.model.weightsVersion }}{{ $identity = append $identity . }}{{ end }}
{{- if eq (toString $values.model.kvFormat) "q8" }}{{ $identity = append $identity "kv-q8" }}{{ end }}
{{- if $values.private.enabled }}
{{- $identity = append $identity $values.private.policy }}
TRACKYARD_PRIVATE: true
TRACKYARD_POLICY: /policy/policy.json
{{- if ne .role "router" }}
TRACKYARD_TPM: {{ $values.private.tpm | quote }}
TRACKYARD_RETIRE_AFTER: {{ $values.private.retireSeconds | default "" | toJson }}
{{- end }}
{{- end }}
{{- /* Another model or policy is another cluster, so old and new pods never meet, and a rollback just works. */}}
TRACKYARD_CLUSTER: {{ .root.Release.Namespace }}.{{ .root.Release.Name }}.{{ toJson $identity | sha256sum | trunc 8 }}
TRACKYARD_TLS_DIR: /tls
TRACKYARD_LOG_FORMAT: {{ $values.logFormat }}
{{- if not .node.drainsFreely }}
TRACKYARD_DRAIN_LIMIT: {{ .drainSeconds }}
{{- end }}
{{- if $values.etcd.urls }}
TRACKYARD_ETCD: {{ join "," $values.etcd.urls | quote }}
{{- if $values.etcd.caSecret }}
TRACKYARD_ETCD_CA: /etcd-ca/ca.crt
{{- end }}
{{- if $values.etcd.clientSecret }}
TRACKYARD_ETCD_CERT: /etcd-client/tls.crt
TRACKYARD_ETCD_KEY: /etcd-client/tls.key
{{- end }}
{{- else }}
TRACKYARD_ETCD: https://{{ include "trackyard.name" .root }}-etcd:2379
TRACKYARD_ETCD_SERVER_NAME: node.trackyard.internal
TRACKYARD_ETCD_CA: /tls/ca.crt
TRACKYARD_ETCD_CERT: /tls/tls.crt
TRACKYARD_ETCD_KEY: /tls/tls.key
{{- end }}
{{- if eq .role "router" }}
TRACKYARD_HOST: 0.0.0.0
TRACKYARD_MODEL: {{ $model.name | quote }}
TRACKYARD_REVISION: {{ $model.revision | quote }}
TRACKYARD_WEIGHTS: {{ $model.weights | quote }}
TRACKYARD_WEIGHTS_VERSION: {{ $values.model.weightsVersion | default "" | toJson }}
TRACKYARD_TRACKS: {{ $model.tracks }}
TRACKYARD_SERVED_MODEL_NAME: {{ $values.model.servedName | join "," | quote }}
TRACKYARD_REPLICAS: {{ $values.shardReplicas }}
TRACKYARD_ALLOW_MIXED_NUMERICS: {{ $values.allowMixedNumerics }}
TRACKYARD_REPAIR_WAIT: {{ $values.holdSeconds }}
TRACKYARD_START_WAIT: {{ $values.holdSeconds }}
TRACKYARD_VLLM_METRICS: {{ $values.monitoring.vllmNames }}
TRACKYARD_CORS_ORIGIN: {{ join "," .node.corsOrigins | quote }}
{{- if $values.apiKeys.secret }}
TRACKYARD_API_KEYS: {{ printf "/api-keys/%s" $values.apiKeys.key | quote }}
{{- end }}
{{- if .node.httpsSecret }}
TRACKYARD_TLS_CERT: /https/tls.crt
TRACKYARD_TLS_KEY: /https/tls.key
{{- end }}
{{- else }}
TRACKYARD_LISTEN: 0.0.0.0:7000
TRACKYARD_METRICS_PORT: 9000
TRACKYARD_ADAPTER_MEMORY: {{ $values.adapterMemory | quote }}
TRACKYARD_DEVICE: {{ .node.device }}
{{- end }}
{{- if eq .role "track" }}
TRACKYARD_GRAMMAR_MEMORY: {{ $values.grammarMemory | quote }}
TRACKYARD_EXPERT_WAIT: {{ $values.holdSeconds }}
TRACKYARD_KV_FORMAT: {{ $values.model.kvFormat | quote }}
TRACKYARD_SHARE_PREFIXES: {{ .node.sharePrefixes | quote }}
TRACKYARD_EXPERT_CACHE: {{ .node.expertCache | toString | quote }}
{{- if eq .node.sync "nccl" }}
TRACKYARD_SYNC: nccl
{{- end }}
{{- if .node.draftModel }}
TRACKYARD_DRAFT_MODEL: {{ .node.draftModel | quote }}
TRACKYARD_DRAFT_WEIGHTS: {{ .node.draftWeights | quote }}
{{- else if .node.draftLayer }}
TRACKYARD_DRAFT_LAYER: true
{{- end }}
{{- if .node.prefixVolume }}
{{- if $values.private.enabled }}{{ fail "private.enabled stores nothing, and so takes no tracks.prefixVolume" }}{{ end }}
TRACKYARD_PREFIX_DIR: /prefixes
TRACKYARD_PREFIX_DIR_SIZE: {{ .node.prefixVolumeSize | quote }}
{{- end }}
{{- else if eq .role "expert" }}
TRACKYARD_CACHE_SIZE: {{ .node.cacheSize | quote }}
TRACKYARD_PREEMPTIBLE: {{ .node.preemptible }}
TRACKYARD_ZONE: {{ .node.zone | quote }}
{{- end }}
{{- end }}

{{/* The variables that Kubernetes fills in. */}}
{{- define "trackyard.references" -}}
{{- $values := .root.Values }}
{{- if ne .role "router" }}
TRACKYARD_ADVERTISE: {fieldRef: {fieldPath: status.podIP}}
TRACKYARD_MACHINE: {fieldRef: {fieldPath: spec.nodeName}}
TRACKYARD_ZONE: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
TRACKYARD_THREADS: {resourceFieldRef: {resource: requests.cpu, divisor: "1"}}
{{- else }}
{{- range $name, $key := dict "API" $values.apiKey "ADMIN" $values.adminKey "GUARD" $values.guardKey }}
{{- if $key.secret }}
TRACKYARD_{{ $name }}_KEY: {secretKeyRef: {name: {{ $key.secret | quote }}, key: {{ $key.key | quote }}}}
{{- end }}
{{- end }}
{{- end }}
{{- with $values.hubToken.secret }}
HF_TOKEN: {secretKeyRef: {name: {{ . | quote }}, key: {{ $values.hubToken.key | quote }}}}
{{- end }}
{{- with and $values.etcd.urls $values.etcd.userSecret }}
TRACKYARD_ETCD_USER: {secretKeyRef: {name: {{ . | quote }}, key: username}}
TRACKYARD_ETCD_PASSWORD: {secretKeyRef: {name: {{ . | quote }}, key: password}}
{{- end }}
{{- end }}

{{/* Volume sources by name, which is also where each is mounted. */}}
{{- define "trackyard.volumes" -}}
{{- $values := .root.Values }}
tls: {secret: {secretName: {{ include "trackyard.tlsSecret" .root | quote }}, defaultMode: 288}}
cache: {{ .node.cache | default (dict "emptyDir" dict) | toJson }}
{{- if $values.private.enabled }}
{{- if not $values.private.policy }}{{ fail "private.enabled needs private.policy" }}{{ end }}
policy: {{ toJson $values.private.policy }}
{{- end }}
{{- with and (eq .role "router") $values.apiKeys.secret }}
api-keys: {secret: {secretName: {{ . | quote }}, defaultMode: 288}}
{{- end }}
{{- with .node.httpsSecret }}
https: {secret: {secretName: {{ . | quote }}, defaultMode: 288}}
{{- end }}
{{- with .node.prefixVolume }}
prefixes: {{ toJson . }}
{{- end }}
{{- with $values.model.volume }}
models: {{ toJson . }}
{{- end }}
{{- with and $values.etcd.urls $values.etcd.caSecret }}
etcd-ca: {secret: {secretName: {{ . | quote }}}}
{{- end }}
{{- with and $values.etcd.urls $values.etcd.clientSecret }}
etcd-client: {secret: {secretName: {{ . | quote }}, defaultMode: 288}}
{{- end }}
{{- end }}

{{/* Takes root, role, suffix, node (the role's values), replicas, drainSeconds, and for experts a pool. */}}
{{- define "trackyard.deployment" -}}
{{- $isRouter := eq .role "router" }}
{{- $scheme := ternary "" ", scheme: HTTPS" (empty .node.httpsSecret) }}
{{- $surge := or $isRouter .node.surge }}
{{- $volumes := include "trackyard.volumes" . | fromYaml }}
{{- $mayWrite := not (and .root.Values.private.enabled (hasPrefix "/" .root.Values.model.name)) }}
{{- /* A router goes on accepting until every proxy has heard that it is leaving. */}}
{{- $pause := ternary 5 0 $isRouter }}
{{- /* What kubectl scale or an autoscaler has set stands, until the count in the values changes. */}}
{{- $live := lookup "apps/v1" "Deployment" .root.Release.Namespace (printf "%s-%s" (include "trackyard.name" .root) .suffix) }}
{{- $isAutoscaled := dig "autoscaling" "enabled" false .node }}
{{- $isUnchanged := eq (dig "metadata" "annotations" "replicas-in-values" "" $live) (toString .replicas) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "trackyard.metadata" (list .root .suffix (dict "app.kubernetes.io/component" .role)) | nindent 2 }}
  annotations:
    replicas-in-values: {{ .replicas | quote }}
spec:
  {{- if and $live (or $isAutoscaled $isUnchanged) }}
  replicas: {{ $live.spec.replicas }}
  {{- else if not $isAutoscaled }}
  replicas: {{ .replicas }}
  {{- end }}
  minReadySeconds: 5
  {{- /* For one pod to fetch and load its share of a large model. */}}
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: {{ ternary 1 0 $surge }}, maxUnavailable: {{ ternary 0 1 $surge }}}
  selector:
    matchLabels: {{- include "trackyard.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "trackyard.selector" . | nindent 8 }}
      {{- with .node.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "trackyard.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ if .node.drainsFreely }}86400{{ else }}{{ add $pause .drainSeconds 5 }}{{ end }}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "trackyard.selector" (omit $ "pool") | nindent 14 }}
        {{- end }}
      containers:
        - name: {{ .role }}
          {{- include "trackyard.image" . | nindent 10 }}
          args: [{{ .role }}]
          env:
            {{- $settings := mergeOverwrite (include "trackyard.settings" . | fromYaml) .root.Values.env .node.env }}
            {{- range $name, $value := $settings }}
            {{- /* Helm reads numbers as floats, and would write large ones with an exponent. */}}
            {{- with ternary (int64 $value) $value (kindIs "float64" $value) | toString }}
            - {name: {{ $name | quote }}, value: {{ replace "$" "$$" . | quote }}}
            {{- end }}
            {{- end }}
            {{- range $name, $source := include "trackyard.references" . | fromYaml }}
            {{- if not (toString (get $settings $name)) }}
            - {name: {{ $name | quote }}, valueFrom: {{ toJson $source }}}
            {{- end }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ ternary 8000 9000 $isRouter }}}
            {{- if not $isRouter }}
            - {name: quic, containerPort: 7000, protocol: UDP}
            {{- end }}
          {{- /* The network thread answers these, however busy the cores are, and while weights load. */}}
          startupProbe:
            httpGet: {path: /healthz, port: http{{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http{{ $scheme }}}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz/node, port: http{{ $scheme }}}
            periodSeconds: 1
            timeoutSeconds: 10
          {{- if $pause }}
          lifecycle:
            preStop: {exec: {command: [sleep, {{ quote $pause }}]}}
          {{- end }}
          volumeMounts:
            {{- range $name, $_ := $volumes }}
            - {name: {{ $name }}, mountPath: /{{ $name }}{{ if not (or (eq $name "prefixes") (and $mayWrite (eq $name "cache"))) }}, readOnly: true{{ end }}}
            {{- end }}
      volumes:
        {{- range $name, $source := $volumes }}
        - name: {{ $name }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
{{- end }}
