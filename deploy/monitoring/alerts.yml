# A job is a cluster. Each gateway counts its own requests, which are summed. All of them report the same
# workers and replicas, so of those the maximum is taken.
groups:
  - name: vlplat
    rules:
      - alert: VlplatNotScraped
        expr: absent(up{job=~"vlplat.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus has found no gateway
          description: No gateway runs, or no job's name begins with vlplat. No other alert can fire.

      - alert: VlplatGatewayDown
        expr: up{job=~"vlplat.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} gives no metrics"
          description: It is down, or refuses Prometheus's key. Prometheus's page of targets says which.

      - alert: VlplatSupervisorUnreachable
        expr: vlplat_supervisor_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot reach the supervisor"
          description: It goes on serving, but learns of no new replica or key. Start the supervisor, or mend the link.

      - alert: VlplatWorkerLost
        expr: max by (job) (max_over_time(vlplat_workers[1h])) - max by (job) (vlplat_workers) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers that have left in the last hour: {{ $value }}"
          description: "`vlplat workers` lists those that remain. This ends by itself an hour after they left."

      - alert: VlplatModelDown
        expr: max by (job, model) (vlplat_wanted_replicas > 0 unless vlplat_ready_replicas > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no replica"
          description: "`vlplat list` and `vlplat logs {{ $labels.model }}` give the cause."

      - alert: VlplatReplicasMissing
        expr: max by (job, model) (vlplat_wanted_replicas - (vlplat_ready_replicas > 0)) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} lacks {{ $value }} of its replicas"
          description: They are still loading, or no worker has room. `vlplat list` says which.

      - alert: VlplatReplicaDied
        expr: max by (job, model) (increase(vlplat_restarts_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.model }} died or was lost"
          description: "It is replaced by itself. `vlplat logs {{ $labels.model }}` gives the cause."

      # A client's own mistakes and a key's limits do not count.
      - alert: VlplatRequestsFailing
        expr: |
          sum by (job, model) (rate(vlplat_server_errors_total[5m]))
            / sum by (job, model) (rate(vlplat_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail"
          description: The gateways' logs have each request's outcome.

      - alert: VlplatQueueFull
        expr: |
          sum by (job, model) (rate(vlplat_requests_total{outcome="queue_full"}[5m]))
            / sum by (job, model) (rate(vlplat_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has no room for {{ $value | humanizePercentage }} of its requests"
          description: Add replicas with `vlplat scale`, or limit the key that `vlplat usage` shows to be busiest.

      - alert: VlplatSlowFirstToken
        expr: histogram_quantile(0.95, sum by (job, model, le) (rate(vlplat_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits {{ $value | humanizeDuration }} or more for {{ $labels.model }} to begin"
          description: Grafana's time by stage tells a queue from slow images or long prompts.

      - alert: VlplatKVCacheTooSmall
        expr: sum by (job, model) (max by (job, model, replica) (rate(vlplat_replica_preemptions_total[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps computing requests again, for lack of KV blocks"
          description: Give it a larger --kv-cache with `vlplat update`, or add replicas with `vlplat scale`.
