# Private mode. No track, expert or router pod can write any file. docs/security.md has the steps.
private:
  enabled: true
  # kubectl create configmap trackyard-policy-1 --from-file policy.json --from-file policy.json.checksums
  # A ConfigMap holds the checksums of about 30 GB of weights. For more, name a claim.
  policy: {configMap: {name: trackyard-policy-1}}
  # The group that owns /dev/tpmrm0 on your machines, usually called tss.
  tpmGroup: 59
  retireSeconds: 86400

model:
  # A model from the hub would need a writable cache.
  name: /models/granite
  volume: {persistentVolumeClaim: {claimName: models}}

# Two of each, so that one serves while the other retires. `devic.es/tpm` stands for the name that
# your device plugin gives /dev/tpmrm0.
tracks:
  groups: 2
  resources:
    limits: {devic.es/tpm: 1}

experts:
  replicas: 2
  resources:
    limits: {devic.es/tpm: 1}
