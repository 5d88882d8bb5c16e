# docker compose up --build --detach     The API and the page at :8000, Prometheus at :9090
# docker compose up --detach --no-recreate --scale expert=4

x-node: &node
  image: ${IMAGE:-trackyard:0.1.0}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  # More than the 25 s in which a router or a track drains.
  stop_grace_period: 30s
  volumes: ["tls:/tls:ro", "cache:/cache"]
  depends_on:
    certs: {condition: service_completed_successfully}
    etcd: {condition: service_started}

x-joining: &joining
  TRACKYARD_TLS_DIR: /tls
  TRACKYARD_ETCD: https://etcd:2379
  TRACKYARD_ETCD_SERVER_NAME: node.trackyard.internal
  TRACKYARD_ETCD_CA: /tls/ca.crt
  TRACKYARD_ETCD_CERT: /tls/tls.crt
  TRACKYARD_ETCD_KEY: /tls/tls.key
  # Without a value, a variable is passed on if you have set it.
  HF_TOKEN:

x-computing: &computing
  <<: *node
  entrypoint: [sh, -c, 'exec trackyard "$$0" --advertise "$$(hostname -i)"']
  environment:
    <<: *joining
    TRACKYARD_LISTEN: 0.0.0.0:7000
    TRACKYARD_METRICS_PORT: 9000
    TRACKYARD_MACHINE: compose
    TRACKYARD_MEMORY: ${TRACKYARD_MEMORY:-2GiB}
    TRACKYARD_THREADS:

services:
  certs:
    image: ${IMAGE:-trackyard:0.1.0}
    build: {context: ., target: cpu, args: [RUST_IMAGE, CPU_IMAGE]}
    entrypoint: [sh, -c, "test -e /tls/tls.key || trackyard certs /tls"]
    volumes: ["tls:/tls"]

  # It keeps nothing that the nodes do not write again.
  etcd:
    <<: *node
    depends_on:
      certs: {condition: service_completed_successfully}
    tmpfs: [/tmp]
    environment: {ETCD_UNSUPPORTED_ARCH: arm64}
    entrypoint:
      - etcd
      - --data-dir=/tmp/etcd
      - --auto-compaction-retention=10m
      - --listen-client-urls=https://0.0.0.0:2379
      - --advertise-client-urls=https://etcd:2379
      - --cert-file=/tls/tls.crt
      - --key-file=/tls/tls.key
      - --trusted-ca-file=/tls/ca.crt
      - --client-cert-auth

  router:
    <<: *node
    command: [router, --start-wait=120]
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    environment:
      <<: *joining
      TRACKYARD_MODEL:
      TRACKYARD_WEIGHTS:
      TRACKYARD_API_KEY:

  track:
    <<: *computing
    command: [track]

  expert:
    <<: *computing
    command: [expert]
    # It stays while other nodes load its shards, and leaves 25 s after that has stalled.
    stop_grace_period: 24h
    scale: 2

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus}
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./compose.prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./k8s/chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

volumes:
  tls:
  cache:
