{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "trackyard.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "trackyard.release" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 7000, protocol: UDP}
        - {port: 2379, protocol: TCP}
      from:
        - podSelector:
            matchLabels: {{- include "trackyard.release" . | nindent 14 }}
    {{- /* A router's metrics are on its API port, so monitors reach that too. */}}
    - ports:
        - {port: 8000, protocol: TCP}
      {{- with $policy.clients }}
      from: {{- concat . $policy.monitors | toYaml | nindent 8 }}
      {{- end }}
    - ports:
        - {port: 9000, protocol: TCP}
      {{- with $policy.monitors }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if eq .Values.tracks.sync "nccl" }}
{{- $tracks := include "trackyard.selector" (dict "root" . "role" "track") }}
---
# NCCL picks its own ports and authenticates nobody, so only tracks may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "trackyard.metadata" (list . "nccl") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $tracks | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 1024, endPort: 65535, protocol: TCP}
      from:
        - podSelector:
            matchLabels: {{- $tracks | nindent 14 }}
{{- end }}
{{- end }}
