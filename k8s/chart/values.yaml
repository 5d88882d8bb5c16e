image:
  # The repository to which you have pushed the images that the Dockerfile builds.
  repository: trackyard
  # The image tag, by default the chart's appVersion. Pods with `device: cuda` add `-cuda` to it.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # The model's hub id, such as OWNER/REPOSITORY or OWNER/REPOSITORY:Q4_K_M, or its folder or GGUF
  # file under /models.
  name: ibm-granite/granite-3.1-1b-a400m-instruct
  # The model's branch, tag or commit. By default, routers take the commit that running ones serve,
  # or else `main`.
  revision: ""
  # The weight format: bf16, q8, q4, q4_mix or stored. The default is q8, stored for a model in GGUF, INT4 or
  # NVFP4, or the format that the model is compressed to.
  weights: ""
  # The format of the KV cache: f16, or q8, which is smaller and faster but only for tracks on CPUs.
  kvFormat: f16
  # Raise this number to accept weights that have changed in place. Nodes refuse them otherwise.
  weightsVersion: 0
  # The model's name in the API, by default `name`. It may be a list of names and patterns, such as
  # [coder, "claude-*"].
  servedName: ""
  # The number of track nodes in a track group.
  tracks: 1
  # A volume source to mount at /models, such as {persistentVolumeClaim: {claimName: models}}.
  volume: {}

# The number of replicas of each shard.
shardReplicas: 2
# With bf16 weights, GPU and CPU expert pools together need this setting. Answers may then depend on
# the node.
allowMixedNumerics: false
# How long requests wait for a track or a shard that is being restarted, while no loading advances.
holdSeconds: 120

# The parts of a node's memory for adapters and for grammars, such as 2GiB. For the defaults, see
# docs/adapters.md and docs/tools.md.
adapterMemory: ""
grammarMemory: ""

# These values name Secrets that you have made. Without `apiKey` or `apiKeys`, the API and the
# page are open to all who reach them.
apiKey: {secret: "", key: api-key}
# A file with a NAME and a KEY on each line. A change needs no restart. See docs/sharing.md.
apiKeys: {secret: "", key: api-keys}
hubToken: {secret: "", key: token}
# `adminKey` allows adding adapters at run time. `guardKey` is for the guard that
# TRACKYARD_GUARD_URL in router.env names.
adminKey: {secret: "", key: admin-key}
guardKey: {secret: "", key: guard-key}

# Private mode: see docs/security.md, and values-private.yaml.
private:
  enabled: false
  # A volume source with policy.json and policy.json.checksums. Give each new policy a new name.
  policy: {}
  # The TPM's path in track and expert pods, where a device plugin puts it, and the group that may
  # open it.
  tpm: /dev/tpmrm0
  tpmGroup: 10001
  # Track and expert containers drain and start again with new keys after this time. 0 is never.
  retireSeconds: 0

logFormat: json
# Variables for every node, such as TRACKYARD_LOG or HF_ENDPOINT. Each role has its own `env` too.
env: {}

# By default the chart makes certificates at the first install, and keeps them.
tls:
  # A Secret with ca.crt, tls.crt and tls.key, as `trackyard certs` writes them.
  existingSecret: ""
  certManager:
    enabled: false
    # The issuer, which must fill in ca.crt. By default, the chart makes an authority for this
    # release alone.
    issuerRef: {}

etcd:
  # The URLs of your own etcd. Without any, the chart runs one.
  urls: []
  # The Secrets for your own etcd: one with ca.crt, one with tls.crt and tls.key, and one with
  # username and password.
  caSecret: ""
  clientSecret: ""
  userSecret: ""
  # The remaining values are for the etcd that the chart runs.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

router:
  replicas: 2
  service: {type: ClusterIP, port: 8000, annotations: {}}
  # A TLS secret with which the routers serve HTTPS. A renewal needs no restart.
  httpsSecret: ""
  # The web pages that may call the API, such as https://chat.example.
  corsOrigins: []
  # The time that a stopping router gives its requests to finish, on top of holdSeconds.
  drainSeconds: 120
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    # Images and PDFs can take 3 GiB of this limit.
    limits: {memory: 4Gi}
  cache: {}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A track or an expert node uses 80% of its memory limit, and a thread for each core that it
# requests. A CPU limit would stall every token, so there is none.
tracks:
  # The number of track groups, each of `model.tracks` pods.
  groups: 1
  device: cpu
  # Turn surge off where no further pod can start, as with one GPU. An upgrade then stops a pod
  # first.
  surge: true
  drainSeconds: 60
  resources:
    requests: {cpu: 2}
    limits: {memory: 2Gi}
  # The cache's volume source, by default an emptyDir. A shared claim spares a new pod its
  # downloads.
  cache: {}
  # A small model that drafts tokens, as a hub id, and the format of its weights. Its memory comes
  # out of the track's. See docs/speculative-decoding.md.
  draftModel: ""
  draftWeights: ""
  # Whether the checkpoint's layer for multi-token prediction may take memory from the context.
  draftLayer: false
  # The most memory for copies of hot experts, such as 8GiB, or "0" for none. By default, a GPU track
  # gives them all that its KV cache does not use. See docs/gpu.md.
  expertCache: ""
  # How the pods of a group exchange states: quic or nccl. With nccl, the network policy lets tracks
  # reach each other on any TCP port, and that traffic is neither encrypted nor authenticated.
  sync: quic
  # When cached prefixes travel between tracks: ahead, on-demand or never.
  sharePrefixes: ahead
  # A volume source that keeps prefixes across restarts, and each pod's size limit there, such as
  # 100GiB. Its files reveal the prompts. Pods may share one claim. See docs/contexts.md.
  prefixVolume: {}
  prefixVolumeSize: ""
  # Autoscaling needs KEDA. Sequences count whether they run or wait, since an empty queue would
  # otherwise undo each step.
  autoscaling: {enabled: false, min: 1, max: 4, sequencesPerGroup: 48}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""

# Each pool is a Deployment, and may override anything under `experts`.
expertPools:
  - name: cpu

experts:
  replicas: 2
  device: cpu
  # Set this for spot machines. Each shard then keeps a replica in some other pool.
  preemptible: false
  # The zone is by default the pod's topology.kubernetes.io/zone label, where Kubernetes sets that.
  zone: ""
  surge: true
  # With `auto`, a pod stays while its hand-over advances, for a day at most.
  drainSeconds: auto
  resources:
    requests: {cpu: 2}
    limits: {memory: 2Gi}
  # With a hub model the cache takes up to twice the memory, so request ephemeral-storage, or name a
  # volume.
  cache: {}
  # The most disk space that cached shards may take, such as 100GiB. The default is half of the free
  # space.
  cacheSize: ""
  # Autoscaling needs KEDA. `busy` is the share of its time that a node should spend on dispatches.
  autoscaling: {enabled: false, min: 2, max: 16, busy: 0.5}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""

networkPolicy:
  enabled: true
  # The NetworkPolicy peers that may reach the API, and the metrics. An empty list admits all.
  clients: []
  monitors: []

monitoring:
  # Creates a PodMonitor and a PrometheusRule, for the Prometheus operator.
  enabled: false
  # The labels that the operator's selectors ask for, such as {release: kube-prometheus-stack}.
  labels: {}
  # Creates a ConfigMap with the dashboard, which Grafana's sidecar loads.
  dashboard: false
  # Exports the request metrics under vLLM's prefix too.
  vllmNames: false
  # The URL of the Prometheus that KEDA queries.
  prometheusUrl: ""
