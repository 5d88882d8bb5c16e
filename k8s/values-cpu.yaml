# CPUs only: Granite on two tracks, on steady expert nodes that hold a copy of every shard, and on
# spot ones for speed.
tracks:
  groups: 2
  resources:
    requests: {cpu: 4}
    limits: {memory: 4Gi}

expertPools:
  - name: steady
    replicas: 2
  - name: spot
    replicas: 2
    preemptible: true
    # Providers give about half a minute's notice.
    drainSeconds: 15
    # Your provider's label and taint go here.
    nodeSelector: {}
    tolerations: []
