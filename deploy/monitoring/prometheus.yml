# Each gateway counts its own requests, so list every one, and no load balancer. `serve` and `supervisor` have
# a gateway too. Give each cluster a job whose name begins with vlplat: the alerts and the dashboard go by that.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: vlplat
    authorization:
      credentials_file: vlplat.key # vlplat keys create prometheus > vlplat.key
    # scheme: https
    # tls_config: {ca_file: ca.crt}
    static_configs:
      - targets: ["127.0.0.1:9997"]
