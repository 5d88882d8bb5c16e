{{- /* One member without a disk is enough: the cluster serves on without it, and fills a new one. */}}
{{- if not .Values.etcd.urls }}
{{- $etcd := dict "root" . "role" "etcd" "node" .Values.etcd }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "trackyard.metadata" (list . "etcd" (dict "app.kubernetes.io/component" "etcd")) | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "trackyard.selector" $etcd | nindent 6 }}
  template:
    metadata:
      labels: {{- include "trackyard.selector" $etcd | nindent 8 }}
    spec:
      {{- include "trackyard.pod" $etcd | nindent 6 }}
      terminationGracePeriodSeconds: 1
      containers:
        - name: etcd
          {{- include "trackyard.image" $etcd | nindent 10 }}
          command:
            - etcd
            - --data-dir=/data/etcd
            - --auto-compaction-retention=10m
            - --logger=zap
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://{{ include "trackyard.name" . }}-etcd:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --enable-grpc-gateway=false
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            - --trusted-ca-file=/tls/ca.crt
            - --client-cert-auth
            - --client-cert-allowed-hostname=node.trackyard.internal
          env:
            {{- /* etcd 3.4 refuses Arm without it, and the others ignore it. */}}
            - {name: ETCD_UNSUPPORTED_ARCH, value: arm64}
          ports:
            - {name: client, containerPort: 2379}
            - {name: health, containerPort: 2381}
          readinessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: data, emptyDir: {}}
        - name: tls
          secret: {secretName: {{ include "trackyard.tlsSecret" . | quote }}, defaultMode: 288}
---
apiVersion: v1
kind: Service
metadata: {{- include "trackyard.metadata" (list . "etcd") | nindent 2 }}
spec:
  selector: {{- include "trackyard.selector" $etcd | nindent 4 }}
  ports:
    - {name: client, port: 2379}
{{- end }}
