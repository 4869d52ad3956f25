# As prometheus.yml, for the gateways of deploy/kubernetes. Prometheus must be allowed to list and watch pods.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: vlplat
    authorization:
      credentials_file: vlplat.key # vlplat keys create prometheus > vlplat.key
    # scheme: https
    # tls_config: {ca_file: ca.crt, server_name: vlplat.example.com}
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [vlplat]}
        selectors:
          - {role: pod, label: "app.kubernetes.io/name=vlplat,app.kubernetes.io/component=gateway", field: status.phase=Running}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
