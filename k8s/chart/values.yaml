image:
  # Where you have pushed what the Dockerfile builds.
  repository: trackyard
  # The chart's appVersion if empty. Pods with `device: cuda` take this tag with `-cuda`.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A hub id, or a folder under /models.
  name: ibm-granite/granite-3.1-1b-a400m-instruct
  # A branch, tag or commit. If empty, routers take the commit that running ones serve, or else `main`.
  revision: ""
  # bf16, q8 or q4. If empty, q8 or what the model is compressed to.
  weights: ""
  # Raise it to accept weights that have changed in place. Nodes refuse them otherwise.
  weightsVersion: 0
  # Its name in the API, if not the one above; or a list of names and patterns, such as [coder, "claude-*"].
  servedName: ""
  # Track nodes in a group.
  tracks: 1
  # Any volume source, mounted at /models, such as {persistentVolumeClaim: {claimName: models}}.
  volume: {}

# Copies of each shard.
shardReplicas: 2
# Needed for GPU and CPU pools together. Answers may then depend on the node.
allowMixedNumerics: false
# How long requests wait for a track or a shard that is being restarted, while no loading advances.
holdSeconds: 120

# Parts of a node's memory, such as 2GiB. If empty, see docs/adapters.md and docs/tools.md.
adapterMemory: ""
grammarMemory: ""

# Secrets that you have made. Without the first, the API and the page are open to all who reach them.
apiKey: {secret: "", key: api-key}
hubToken: {secret: "", key: token}
# For adding adapters at run time, and for a guard that TRACKYARD_GUARD_URL in router.env names.
adminKey: {secret: "", key: admin-key}
guardKey: {secret: "", key: guard-key}

# Private mode: see docs/security.md, and values-private.yaml.
private:
  enabled: false
  # A volume source with policy.json and policy.json.checksums. Give each new policy a new name.
  policy: {}
  # In track and expert pods, where a device plugin puts it; and the group that may open it.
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
    # It must fill in ca.crt. If empty, the chart makes an authority for this release alone.
    issuerRef: {}

etcd:
  # Your own etcd. If empty, the chart runs one.
  urls: []
  # For your own: Secrets with ca.crt; with tls.crt and tls.key; with username and password.
  caSecret: ""
  clientSecret: ""
  userSecret: ""
  # For the chart's.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

router:
  replicas: 2
  service: {type: ClusterIP, port: 8000, annotations: {}}
  # For its requests to finish, on top of holdSeconds.
  drainSeconds: 120
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    # Images and PDFs can take 3 GiB of it.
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
  # Groups of `model.tracks` pods.
  groups: 1
  device: cpu
  # False where no further pod can start, as with one GPU. An upgrade then stops a pod first.
  surge: true
  drainSeconds: 60
  resources:
    requests: {cpu: 2}
    limits: {memory: 2Gi}
  # Any volume source, or else an emptyDir. A shared claim spares a new pod its downloads.
  cache: {}
  # With KEDA. Sequences count whether they run or wait, or an empty queue would undo each step.
  autoscaling: {enabled: false, min: 1, max: 4, sequencesPerGroup: 48}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""

# A Deployment each. A pool may override anything under `experts`.
expertPools:
  - name: cpu

experts:
  replicas: 2
  device: cpu
  # For spot machines: each shard keeps a copy in some other pool.
  preemptible: false
  # If empty, the pod's topology.kubernetes.io/zone label, where Kubernetes sets that.
  zone: ""
  surge: true
  # With `auto`, a pod stays while its hand-over advances, for a day at most.
  drainSeconds: auto
  resources:
    requests: {cpu: 2}
    limits: {memory: 2Gi}
  # With a hub model it takes up to twice the memory, so request ephemeral-storage, or name a volume.
  cache: {}
  # The most that cached shards may take of it, such as 100GiB. If empty, half of the disk's free space.
  cacheSize: ""
  # With KEDA. `busy` is the share of its time that a node should spend on dispatches.
  autoscaling: {enabled: false, min: 2, max: 16, busy: 0.5}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the API, and the metrics. If empty, all may.
  clients: []
  monitors: []

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus operator.
  enabled: false
  # What its selectors ask for, such as {release: kube-prometheus-stack}.
  labels: {}
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
  # Request metrics under vLLM's prefix too.
  vllmNames: false
  # The Prometheus that KEDA asks.
  prometheusUrl: ""
