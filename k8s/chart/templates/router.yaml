{{- $router := dict "root" . "role" "router" "suffix" "router" "node" .Values.router "replicas" .Values.router.replicas "drainSeconds" (add .Values.router.drainSeconds .Values.holdSeconds) }}
{{- include "trackyard.deployment" $router }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "trackyard.metadata" (list . "") | nindent 2 }}
  {{- with .Values.router.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.router.service.type }}
  selector: {{- include "trackyard.selector" $router | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.router.service.port }}, targetPort: http}
