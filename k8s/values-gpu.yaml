# Attention on one GPU, and the experts on CPUs.
tracks:
  device: cuda
  # With a GPU to spare, true lets an upgrade pass without a pause.
  surge: false
  resources:
    requests: {cpu: 2}
    limits: {memory: 8Gi, nvidia.com/gpu: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

experts:
  replicas: 4
  resources:
    requests: {cpu: 8}
    limits: {memory: 4Gi}
