# A `job` is one cluster. The chart narrows every selector to its own.
groups:
  - name: trackyard
    rules:
      - alert: TrackyardNoRouter
        expr: |
          count by (job) (max_over_time(trackyard_node_info{job=~".+"}[1h]))
            unless count by (job) (trackyard_node_info{job=~".+",role="router"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router of {{ $labels.job }} answers.
          runbook: Read the last log line of a router pod, which names why it ended.

      - alert: TrackyardNoTrack
        expr: max by (job) (trackyard_tracks{job=~".+"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No track group of {{ $labels.job }} takes requests.
          runbook: Look for track pods that are pending or restarting; a running one's /readyz says what it waits for.

      - alert: TrackyardShardsMissing
        expr: max by (job) (trackyard_shards_missing{job=~".+"}) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} shards of {{ $labels.job }} have no live copy."
          runbook: Run `trackyard status`; add expert nodes if it names missing memory, or mend the source that it names.

      - alert: TrackyardRequestsFailing
        expr: |
          sum by (job) (
            rate(trackyard_http_requests_total{job=~".+",status=~"5..",route=~".*completions"}[5m])
              or rate(trackyard_request_failure_total{job=~".+"}[5m])
          ) / sum by (job) (rate(trackyard_http_requests_total{job=~".+",route=~".*completions"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests to {{ $labels.job }} are failing.
          runbook: Find a failed request_id in the router's log, and read its track's log around the same id.

      - alert: TrackyardOverloaded
        expr: sum by (job) (rate(trackyard_http_requests_total{job=~".+",status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} turns requests away."
          runbook: Add expert nodes if dispatches queue or compute for most of a step, and otherwise track groups.

      - alert: TrackyardUnderReplicated
        expr: max by (job) (trackyard_shards_under_replicated{job=~".+"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} shards of {{ $labels.job }} have fewer copies than asked for."
          runbook: Add expert nodes until their memory exceeds trackyard_wanted_shard_bytes, or lower --replicas.

      - alert: TrackyardUnbalanced
        expr: |
          max by (job) (rate(trackyard_expert_busy_seconds_total{job=~".+"}[10m]))
            > 2 * avg by (job) (rate(trackyard_expert_busy_seconds_total{job=~".+"}[10m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: One expert node of {{ $labels.job }} is twice as busy as the mean, and tokens wait for it.
          runbook: In `trackyard status`, look for a node that is slow, alone in its zone, or large beside full ones; --rebalance must not be 0.

      - alert: TrackyardDispatchRetries
        expr: |
          rate(trackyard_dispatch_retries_total{job=~".+"}[5m])
            / rate(trackyard_dispatch_seconds_count{job=~".+"}[5m]) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} sends many calls a second time."
          runbook: Run `trackyard doctor --url` to find the slow node or link.

      - alert: TrackyardPacketLoss
        expr: |
          sum by (job, node) (rate(trackyard_link_lost_packets_total{job=~".+"}[5m]))
            / sum by (job, node) (rate(trackyard_link_sent_packets_total{job=~".+"}[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} loses over 2% of its packets."
          runbook: Run `trackyard doctor --url`, which tells a small UDP buffer from a bad link.

      - alert: TrackyardCpuThrottled
        expr: |
          rate(trackyard_cpu_throttled_periods_total{job=~".+"}[5m])
            / rate(trackyard_cpu_periods_total{job=~".+"}[5m]) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A CPU limit keeps stopping {{ $labels.node }}, and tokens wait for it.
          runbook: Remove the pod's CPU limit and keep its request.

      - alert: TrackyardKvCacheFull
        expr: rate(trackyard_num_preemptions_total{job=~".+"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps setting sequences back for want of KV pages."
          runbook: Give the tracks more memory, add track groups, or lower --max-running.

      - alert: TrackyardEtcdDown
        expr: count by (job) (trackyard_etcd_up{job=~".+"} == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes of {{ $labels.job }} do not reach etcd, so none can join and no shard can move."
          runbook: "`trackyard status` gives the cause; restart etcd, even empty, and leave the nodes running."

      - alert: TrackyardEtcdFilling
        expr: |
          max by (job) (trackyard_etcd_bytes{job=~".+"} / trackyard_etcd_quota_bytes{job=~".+"}) > 0.8
            or max by (job) (trackyard_etcd_full{job=~".+"}) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The etcd of {{ $labels.job }} is near its quota or at it, where no node can join and no shard can move.
          runbook: Compact and defragment etcd, disarm its alarm, and run it with --auto-compaction-retention.

      - alert: TrackyardWeightsDiffer
        expr: sum by (job, node) (trackyard_shards_refused_total{job=~".+"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has met a copy of the weights that differs from the first."
          runbook: Its log names the shard and the source; restore that file, and then restart the node.
