# promtool test rules alerts.test.yml. Most cases have two gateways, and each alert comes once.
rule_files: [alerts.yml]

tests:
  - name: a busy, healthy cluster with an idle model, clients' mistakes, and a supervisor that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="vlplat", instance="a"}', values: 1x60}
      - {series: 'up{job="node", instance="x"}', values: 0x60}
      - {series: 'vlplat_supervisor_up{job="vlplat", instance="a"}', values: 1x9 0 1x49}
      - {series: 'vlplat_workers{job="vlplat", instance="a"}', values: 2x9 stale 0 2x48}
      - {series: 'vlplat_restarts_total{job="vlplat", instance="a", model="m"}', values: 3x9 stale 0x49}
      - {series: 'vlplat_wanted_replicas{job="vlplat", instance="a", model="m"}', values: 2x60}
      - {series: 'vlplat_ready_replicas{job="vlplat", instance="a", model="m"}', values: 2x60}
      - {series: 'vlplat_wanted_replicas{job="vlplat", instance="a", model="idle"}', values: 0x60}
      - {series: 'vlplat_ready_replicas{job="vlplat", instance="a", model="idle"}', values: 0x60}
      - {series: 'vlplat_requests_total{job="vlplat", instance="a", model="m", outcome="stop"}', values: 0+100x60}
      - {series: 'vlplat_requests_total{job="vlplat", instance="a", model="m", outcome="invalid_image"}', values: 0+100x60}
      - {series: 'vlplat_requests_total{job="vlplat", instance="a", model="m", outcome="replica_lost"}', values: 0+1x60}
      - {series: 'vlplat_server_errors_total{job="vlplat", instance="a", model="m"}', values: 0+1x60}
      - {series: 'vlplat_requests_total{job="vlplat", instance="a", model="idle", outcome="queue_full"}', values: 5x60}
      # 0.07 a second, which would be too many if it were counted for each gateway.
      - {series: 'vlplat_replica_preemptions_total{job="vlplat", instance="a", model="m", replica="r"}', values: 0+4x60}
      - {series: 'vlplat_replica_preemptions_total{job="vlplat", instance="b", model="m", replica="r"}', values: 0+4x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 60m, exp_samples: []}

  - name: nothing is scraped
    interval: 1m
    input_series:
      - {series: 'up{job="node"}', values: 1x10}
    alert_rule_test:
      - alertname: VlplatNotScraped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus has found no gateway
              description: No gateway runs, or no job's name begins with vlplat. No other alert can fire.

  - name: the supervisor dies, with its gateway
    interval: 1m
    input_series:
      - {series: 'up{job="vlplat", instance="a"}', values: 1 0x9}
      - {series: 'up{job="vlplat", instance="b"}', values: 1x10}
      - {series: 'vlplat_supervisor_up{job="vlplat", instance="b"}', values: 1 0x9}
    alert_rule_test:
      - alertname: VlplatGatewayDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: vlplat, instance: a}
            exp_annotations:
              summary: The gateway a gives no metrics
              description: It is down, or refuses Prometheus's key. Prometheus's page of targets says which.
      - alertname: VlplatSupervisorUnreachable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: vlplat, instance: b}
            exp_annotations:
              summary: The gateway b cannot reach the supervisor
              description: It goes on serving, but learns of no new replica or key. Start the supervisor, or mend the link.

  - name: a worker dies, and then the other
    interval: 1m
    input_series:
      - {series: 'vlplat_workers{job="vlplat", instance="a"}', values: 2x4 1x19 0x60}
      - {series: 'vlplat_workers{job="vlplat", instance="b"}', values: 2x4 1x19 0x60}
      - {series: 'vlplat_restarts_total{job="vlplat", instance="a", model="m"}', values: 0x4 1x19 2x60}
      - {series: 'vlplat_restarts_total{job="vlplat", instance="b", model="m"}', values: 0x4 1x19 2x60}
      - {series: 'vlplat_wanted_replicas{job="vlplat", instance="a", model="m"}', values: 2x85}
      - {series: 'vlplat_wanted_replicas{job="vlplat", instance="b", model="m"}', values: 2x85}
      - {series: 'vlplat_ready_replicas{job="vlplat", instance="a", model="m"}', values: 2x4 1x19 0x60}
      - {series: 'vlplat_ready_replicas{job="vlplat", instance="b", model="m"}', values: 2x4 1x19 0x60}
    alert_rule_test:
      - alertname: VlplatReplicaDied
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: vlplat, model: m}
            exp_annotations:
              summary: A replica of m died or was lost
              description: It is replaced by itself. `vlplat logs m` gives the cause.
      - alertname: VlplatWorkerLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: vlplat}
            exp_annotations:
              summary: "Workers that have left in the last hour: 1"
              description: "`vlplat workers` lists those that remain. This ends by itself an hour after they left."
      - alertname: VlplatReplicasMissing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: vlplat, model: m}
            exp_annotations:
              summary: m lacks 1 of its replicas
              description: They are still loading, or no worker has room. `vlplat list` says which.
      - {alertname: VlplatReplicaDied, eval_time: 21m}
      - {alertname: VlplatModelDown, eval_time: 29m}
      - alertname: VlplatModelDown
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: critical, job: vlplat, model: m}
            exp_annotations:
              summary: m has no replica
              description: "`vlplat list` and `vlplat logs m` give the cause."
      - {alertname: VlplatReplicasMissing, eval_time: 31m}
      - {alertname: VlplatWorkerLost, eval_time: 85m}

  - name: one gateway's requests fail, and the other's find no room
    interval: 1m
    input_series:
      - {series: 'vlplat_requests_total{job="vlplat", instance="a", model="m", outcome="stop"}', values: 0+40x20}
      - {series: 'vlplat_requests_total{job="vlplat", instance="b", model="m", outcome="stop"}', values: 0+40x20}
      - {series: 'vlplat_requests_total{job="vlplat", instance="a", model="m", outcome="out_of_memory"}', values: 0+10x20}
      - {series: 'vlplat_server_errors_total{job="vlplat", instance="a", model="m"}', values: 0+10x20}
      - {series: 'vlplat_requests_total{job="vlplat", instance="b", model="m", outcome="queue_full"}', values: 0+10x20}
    alert_rule_test:
      - alertname: VlplatRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: vlplat, model: m}
            exp_annotations:
              summary: 10% of the requests to m fail
              description: The gateways' logs have each request's outcome.
      - alertname: VlplatQueueFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: vlplat, model: m}
            exp_annotations:
              summary: m has no room for 10% of its requests
              description: Add replicas with `vlplat scale`, or limit the key that `vlplat usage` shows to be busiest.

  - name: a model has too much to do
    interval: 1m
    input_series:
      - {series: 'vlplat_first_token_seconds_bucket{job="vlplat", instance="a", model="m", le="10.0"}', values: 0+90x20}
      - {series: 'vlplat_first_token_seconds_bucket{job="vlplat", instance="b", model="m", le="10.0"}', values: 0+90x20}
      - {series: 'vlplat_first_token_seconds_bucket{job="vlplat", instance="a", model="m", le="25.0"}', values: 0+100x20}
      - {series: 'vlplat_first_token_seconds_bucket{job="vlplat", instance="b", model="m", le="25.0"}', values: 0+100x20}
      - {series: 'vlplat_first_token_seconds_bucket{job="vlplat", instance="a", model="m", le="+Inf"}', values: 0+100x20}
      - {series: 'vlplat_first_token_seconds_bucket{job="vlplat", instance="b", model="m", le="+Inf"}', values: 0+100x20}
      - {series: 'vlplat_replica_preemptions_total{job="vlplat", instance="a", model="m", replica="r"}', values: 0+12x20}
      - {series: 'vlplat_replica_preemptions_total{job="vlplat", instance="b", model="m", replica="r"}', values: 0+12x20}
    alert_rule_test:
      - alertname: VlplatSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: vlplat, model: m}
            exp_annotations:
              summary: One request in 20 waits 17.5s or more for m to begin
              description: Grafana's time by stage tells a queue from slow images or long prompts.
      - alertname: VlplatKVCacheTooSmall
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: vlplat, model: m}
            exp_annotations:
              summary: m keeps computing requests again, for lack of KV blocks
              description: Give it a larger --kv-cache with `vlplat update`, or add replicas with `vlplat scale`.
