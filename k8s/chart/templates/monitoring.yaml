{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "trackyard.metadata" (list . "" .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "trackyard.release" . | nindent 6 }}
  podTargetLabels: [pool]
  podMetricsEndpoints:
    {{- if .Values.router.httpsSecret }}
    {{- /* Pods are scraped by address, which the routers' certificate does not name. */}}
    {{- range $action := list "drop" "keep" }}
    - port: http
      interval: 15s
      relabelings:
        - {action: {{ $action }}, sourceLabels: [__meta_kubernetes_pod_container_name], regex: router}
      {{- if eq $action "keep" }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
    {{- end }}
    {{- else }}
    - {port: http, interval: 15s}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "trackyard.metadata" (list . "" .Values.monitoring.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job=~".+"` (include "trackyard.job" .) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "trackyard.metadata" (list . "dashboard" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  trackyard.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
