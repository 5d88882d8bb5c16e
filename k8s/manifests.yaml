# Made from the chart by scripts/render-manifests.
# It needs a Secret, as docs/guides/deploy-on-kubernetes.md says.
---
# Source: trackyard/templates/network.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trackyard
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: trackyard
      app.kubernetes.io/instance: "trackyard"
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 7000, protocol: UDP}
        - {port: 2379, protocol: TCP}
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: trackyard
              app.kubernetes.io/instance: "trackyard"
    - ports:
        - {port: 8000, protocol: TCP}
    - ports:
        - {port: 9000, protocol: TCP}

---
# Source: trackyard/templates/disruption.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trackyard-router
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: trackyard
      app.kubernetes.io/instance: "trackyard"
      app.kubernetes.io/component: router
---
# Source: trackyard/templates/disruption.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trackyard-track
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: trackyard
      app.kubernetes.io/instance: "trackyard"
      app.kubernetes.io/component: track
---
# Source: trackyard/templates/disruption.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trackyard-expert
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: trackyard
      app.kubernetes.io/instance: "trackyard"
      app.kubernetes.io/component: expert

---
# Source: trackyard/templates/etcd.yaml
apiVersion: v1
kind: Service
metadata:
  name: trackyard-etcd
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
spec:
  selector:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
    app.kubernetes.io/component: etcd
  ports:
    - {name: client, port: 2379}

---
# Source: trackyard/templates/router.yaml
apiVersion: v1
kind: Service
metadata:
  name: trackyard
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000, targetPort: http}

---
# Source: trackyard/templates/etcd.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trackyard-etcd
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
    app.kubernetes.io/component: etcd
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: trackyard
      app.kubernetes.io/instance: "trackyard"
      app.kubernetes.io/component: etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trackyard
        app.kubernetes.io/instance: "trackyard"
        app.kubernetes.io/component: etcd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 1
      containers:
        - name: etcd
          image: "trackyard:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          command:
            - etcd
            - --data-dir=/data/etcd
            - --auto-compaction-retention=10m
            - --logger=zap
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://trackyard-etcd:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --enable-grpc-gateway=false
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            - --trusted-ca-file=/tls/ca.crt
            - --client-cert-auth
            - --client-cert-allowed-hostname=node.trackyard.internal
          env:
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
          secret: {secretName: "trackyard-tls", defaultMode: 288}
---
# Source: trackyard/templates/experts.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trackyard-expert-cpu
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
    app.kubernetes.io/component: expert
  annotations:
    replicas-in-values: "2"
spec:
  replicas: 2
  minReadySeconds: 5
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: trackyard
      app.kubernetes.io/instance: "trackyard"
      app.kubernetes.io/component: expert
      pool: "cpu"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trackyard
        app.kubernetes.io/instance: "trackyard"
        app.kubernetes.io/component: expert
        pool: "cpu"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 86400
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: trackyard
              app.kubernetes.io/instance: "trackyard"
              app.kubernetes.io/component: expert
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: trackyard
              app.kubernetes.io/instance: "trackyard"
              app.kubernetes.io/component: expert
      containers:
        - name: expert
          image: "trackyard:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 2
          args: [expert]
          env:
            - {name: "TRACKYARD_CLUSTER", value: "default.trackyard.ca7f2e40"}
            - {name: "TRACKYARD_DEVICE", value: "cpu"}
            - {name: "TRACKYARD_ETCD", value: "https://trackyard-etcd:2379"}
            - {name: "TRACKYARD_ETCD_CA", value: "/tls/ca.crt"}
            - {name: "TRACKYARD_ETCD_CERT", value: "/tls/tls.crt"}
            - {name: "TRACKYARD_ETCD_KEY", value: "/tls/tls.key"}
            - {name: "TRACKYARD_ETCD_SERVER_NAME", value: "node.trackyard.internal"}
            - {name: "TRACKYARD_LISTEN", value: "0.0.0.0:7000"}
            - {name: "TRACKYARD_LOG_FORMAT", value: "json"}
            - {name: "TRACKYARD_METRICS_PORT", value: "9000"}
            - {name: "TRACKYARD_PREEMPTIBLE", value: "false"}
            - {name: "TRACKYARD_TLS_DIR", value: "/tls"}
            - {name: "TRACKYARD_ADVERTISE", valueFrom: {"fieldRef":{"fieldPath":"status.podIP"}}}
            - {name: "TRACKYARD_MACHINE", valueFrom: {"fieldRef":{"fieldPath":"spec.nodeName"}}}
            - {name: "TRACKYARD_THREADS", valueFrom: {"resourceFieldRef":{"divisor":"1","resource":"requests.cpu"}}}
            - {name: "TRACKYARD_ZONE", valueFrom: {"fieldRef":{"fieldPath":"metadata.labels['topology.kubernetes.io/zone']"}}}
          ports:
            - {name: http, containerPort: 9000}
            - {name: quic, containerPort: 7000, protocol: UDP}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz/node, port: http}
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: cache
          emptyDir: {}
        - name: tls
          secret:
            defaultMode: 288
            secretName: trackyard-tls

---
# Source: trackyard/templates/router.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trackyard-router
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
    app.kubernetes.io/component: router
  annotations:
    replicas-in-values: "2"
spec:
  replicas: 2
  minReadySeconds: 5
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: trackyard
      app.kubernetes.io/instance: "trackyard"
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trackyard
        app.kubernetes.io/instance: "trackyard"
        app.kubernetes.io/component: router
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 250
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: trackyard
              app.kubernetes.io/instance: "trackyard"
              app.kubernetes.io/component: router
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: trackyard
              app.kubernetes.io/instance: "trackyard"
              app.kubernetes.io/component: router
      containers:
        - name: router
          image: "trackyard:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              memory: 4Gi
            requests:
              cpu: 250m
              memory: 256Mi
          args: [router]
          env:
            - {name: "TRACKYARD_ALLOW_MIXED_NUMERICS", value: "false"}
            - {name: "TRACKYARD_CLUSTER", value: "default.trackyard.ca7f2e40"}
            - {name: "TRACKYARD_DRAIN_LIMIT", value: "240"}
            - {name: "TRACKYARD_ETCD", value: "https://trackyard-etcd:2379"}
            - {name: "TRACKYARD_ETCD_CA", value: "/tls/ca.crt"}
            - {name: "TRACKYARD_ETCD_CERT", value: "/tls/tls.crt"}
            - {name: "TRACKYARD_ETCD_KEY", value: "/tls/tls.key"}
            - {name: "TRACKYARD_ETCD_SERVER_NAME", value: "node.trackyard.internal"}
            - {name: "TRACKYARD_HOST", value: "0.0.0.0"}
            - {name: "TRACKYARD_LOG_FORMAT", value: "json"}
            - {name: "TRACKYARD_MODEL", value: "ibm-granite/granite-3.1-1b-a400m-instruct"}
            - {name: "TRACKYARD_REPAIR_WAIT", value: "120"}
            - {name: "TRACKYARD_REPLICAS", value: "2"}
            - {name: "TRACKYARD_START_WAIT", value: "120"}
            - {name: "TRACKYARD_TLS_DIR", value: "/tls"}
            - {name: "TRACKYARD_TRACKS", value: "1"}
            - {name: "TRACKYARD_VLLM_METRICS", value: "false"}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz/node, port: http}
            periodSeconds: 1
            timeoutSeconds: 10
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: cache
          emptyDir: {}
        - name: tls
          secret:
            defaultMode: 288
            secretName: trackyard-tls
---
# Source: trackyard/templates/tracks.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trackyard-track
  labels:
    app.kubernetes.io/name: trackyard
    app.kubernetes.io/instance: "trackyard"
    app.kubernetes.io/component: track
  annotations:
    replicas-in-values: "1"
spec:
  replicas: 1
  minReadySeconds: 5
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: trackyard
      app.kubernetes.io/instance: "trackyard"
      app.kubernetes.io/component: track
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trackyard
        app.kubernetes.io/instance: "trackyard"
        app.kubernetes.io/component: track
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 65
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: trackyard
              app.kubernetes.io/instance: "trackyard"
              app.kubernetes.io/component: track
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: trackyard
              app.kubernetes.io/instance: "trackyard"
              app.kubernetes.io/component: track
      containers:
        - name: track
          image: "trackyard:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 2
          args: [track]
          env:
            - {name: "TRACKYARD_CLUSTER", value: "default.trackyard.ca7f2e40"}
            - {name: "TRACKYARD_DEVICE", value: "cpu"}
            - {name: "TRACKYARD_DRAIN_LIMIT", value: "60"}
            - {name: "TRACKYARD_ETCD", value: "https://trackyard-etcd:2379"}
            - {name: "TRACKYARD_ETCD_CA", value: "/tls/ca.crt"}
            - {name: "TRACKYARD_ETCD_CERT", value: "/tls/tls.crt"}
            - {name: "TRACKYARD_ETCD_KEY", value: "/tls/tls.key"}
            - {name: "TRACKYARD_ETCD_SERVER_NAME", value: "node.trackyard.internal"}
            - {name: "TRACKYARD_EXPERT_WAIT", value: "120"}
            - {name: "TRACKYARD_KV_FORMAT", value: "f16"}
            - {name: "TRACKYARD_LISTEN", value: "0.0.0.0:7000"}
            - {name: "TRACKYARD_LOG_FORMAT", value: "json"}
            - {name: "TRACKYARD_METRICS_PORT", value: "9000"}
            - {name: "TRACKYARD_SHARE_PREFIXES", value: "ahead"}
            - {name: "TRACKYARD_TLS_DIR", value: "/tls"}
            - {name: "TRACKYARD_ADVERTISE", valueFrom: {"fieldRef":{"fieldPath":"status.podIP"}}}
            - {name: "TRACKYARD_MACHINE", valueFrom: {"fieldRef":{"fieldPath":"spec.nodeName"}}}
            - {name: "TRACKYARD_THREADS", valueFrom: {"resourceFieldRef":{"divisor":"1","resource":"requests.cpu"}}}
            - {name: "TRACKYARD_ZONE", valueFrom: {"fieldRef":{"fieldPath":"metadata.labels['topology.kubernetes.io/zone']"}}}
          ports:
            - {name: http, containerPort: 9000}
            - {name: quic, containerPort: 7000, protocol: UDP}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz/node, port: http}
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: cache
          emptyDir: {}
        - name: tls
          secret:
            defaultMode: 288
            secretName: trackyard-tls
