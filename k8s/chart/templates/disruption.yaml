{{- /* One budget covers all pools, since a shard's copies may be in any. */}}
{{- range list "router" "track" "expert" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "trackyard.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "trackyard.selector" (dict "root" $ "role" .) | nindent 6 }}
{{- end }}
