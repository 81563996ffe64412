global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: onceward
    static_configs:
      - targets: [onceward:9464]
