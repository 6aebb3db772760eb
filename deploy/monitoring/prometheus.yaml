# For a Prometheus in the cluster, with the Secret varve-monitor mounted at /etc/varve.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: varve
    scrape_interval: 30s
    authorization: {credentials_file: /etc/varve/monitor-token}
    static_configs:
      - targets: [varve-operator.varve.svc:9090]
        labels: {daemon: operator}
    # The operator lists all the other daemons.
    http_sd_configs:
      - url: http://varve-operator.varve.svc:9090/targets
        authorization: {credentials_file: /etc/varve/monitor-token}
