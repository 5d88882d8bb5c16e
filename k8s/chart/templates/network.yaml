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
{{- end }}
