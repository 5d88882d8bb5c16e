{{- $name := include "trackyard.name" . }}
{{- $secret := include "trackyard.tlsSecret" . }}
{{- $node := "node.trackyard.internal" }}
{{- if and .Values.tls.existingSecret .Values.tls.certManager.enabled }}
{{- fail "set tls.existingSecret or tls.certManager.enabled, not both" }}
{{- else if .Values.tls.certManager.enabled }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "trackyard.metadata" (list . "") | nindent 2 }}
spec:
  secretName: {{ $secret }}
  commonName: {{ $node }}
  dnsNames: [{{ $node }}]
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {{ .Values.tls.certManager.issuerRef | default (dict "name" (print $name "-ca")) | toJson }}
{{- if not .Values.tls.certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "trackyard.metadata" (list . "ca") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "trackyard.metadata" (list . "ca") | nindent 2 }}
spec:
  isCA: true
  secretName: {{ $name }}-ca
  commonName: Trackyard cluster CA
  duration: 876000h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "trackyard.metadata" (list . "root") | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
{{- else if not .Values.tls.existingSecret }}
apiVersion: v1
kind: Secret
metadata: {{- include "trackyard.metadata" (list . "tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- with lookup "v1" "Secret" .Release.Namespace $secret }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- /* The authority's key is thrown away, so nothing could renew a shorter life. */}}
  {{- $ca := genCA "Trackyard cluster CA" 36500 }}
  {{- $signed := genSignedCert $node nil (list $node) 36500 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $signed.Cert }}
  tls.key: {{ b64enc $signed.Key }}
  {{- end }}
{{- end }}
