# Each series turns bad at minute 30. No alert may fire before its time, and each has to after it.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'varve_cluster_health{storage_cluster="main", health="unavailable"}', values: 0+0x29 1+0x30}
    alert_rule_test:
      - {alertname: VarveUnavailable, eval_time: 30m}
      - alertname: VarveUnavailable
        eval_time: 32m
        exp_alerts:
          - exp_labels: {storage_cluster: main, health: unavailable, severity: critical}
            exp_annotations: {summary: "Some volumes of main make their hosts wait."}
  - interval: 1m
    input_series:
      - {series: 'varve_cluster_health{storage_cluster="main", health="degraded"}', values: 0+0x29 1+0x30}
    alert_rule_test:
      - {alertname: VarveDegraded, eval_time: 44m}
      - alertname: VarveDegraded
        eval_time: 46m
        exp_alerts:
          - exp_labels: {storage_cluster: main, health: degraded, severity: warning}
            exp_annotations: {summary: "main has less redundancy than its scheme gives."}
  - interval: 1m
    input_series:
      - {series: 'varve_node_online{storage_cluster="main", node="a"}', values: 1+0x29 0+0x30}
      - {series: 'varve_node_online{storage_cluster="main", node="b"}', values: 0+0x60}
      - {series: 'varve_node_stopped{storage_cluster="main", node="b"}', values: 1+0x60}
    alert_rule_test:
      - {alertname: VarveNodeDown, eval_time: 34m}
      - alertname: VarveNodeDown
        eval_time: 36m
        exp_alerts:
          - exp_labels: {storage_cluster: main, node: a, severity: warning}
            exp_annotations: {summary: "Node a is offline, and was not told to stop."}
  - interval: 1m
    input_series:
      - {series: 'varve_device_online{storage_cluster="main", node="up", path="/dev/sdb"}', values: 1+0x29 0+0x30}
      - {series: 'varve_node_online{storage_cluster="main", node="up"}', values: 1+0x60}
      - {series: 'varve_device_online{storage_cluster="main", node="down"}', values: 0+0x60}
    alert_rule_test:
      - {alertname: VarveDeviceDown, eval_time: 30m}
      - alertname: VarveDeviceDown
        eval_time: 32m
        exp_alerts:
          - exp_labels: {storage_cluster: main, node: up, path: /dev/sdb, severity: warning}
            exp_annotations: {summary: "Device /dev/sdb of node up cannot be used."}
  - interval: 1m
    input_series:
      - {series: 'varve_cluster_capacity{storage_cluster="main", level="warning"}', values: 0+0x29 1+0x30}
    alert_rule_test:
      - {alertname: VarveFillingUp, eval_time: 34m}
      - alertname: VarveFillingUp
        eval_time: 36m
        exp_alerts:
          - exp_labels: {storage_cluster: main, level: warning, severity: warning}
            exp_annotations: {summary: "A device of main is past the warning threshold."}
  - interval: 1m
    input_series:
      - {series: 'varve_cluster_capacity{storage_cluster="main", level="full"}', values: 0+0x29 1+0x30}
    alert_rule_test:
      - {alertname: VarveNearlyFull, eval_time: 30m}
      - alertname: VarveNearlyFull
        eval_time: 32m
        exp_alerts:
          - exp_labels: {storage_cluster: main, severity: critical}
            exp_annotations: {summary: "main is about to refuse writes, or does."}
  - interval: 1m
    input_series:
      - {series: 'varve_tasks_waiting{storage_cluster="main", kind="repair"}', values: 0+0x29 1+0x30}
    alert_rule_test:
      - {alertname: VarveRepairStuck, eval_time: 44m}
      - alertname: VarveRepairStuck
        eval_time: 46m
        exp_alerts:
          - exp_labels: {storage_cluster: main, kind: repair, severity: warning}
            exp_annotations: {summary: "A repair in main cannot go on."}
  - interval: 1m
    input_series:
      - {series: 'varve_tasks_lost_shards{storage_cluster="main", kind="scrub"}', values: 0+0x29 1+0x30}
    alert_rule_test:
      - {alertname: VarveDataLost, eval_time: 29m}
      - alertname: VarveDataLost
        eval_time: 31m
        exp_alerts:
          - exp_labels: {storage_cluster: main, severity: critical}
            exp_annotations: {summary: "A task in main could not make some shards whole."}
  - interval: 1m
    input_series:
      - {series: 'varve_volume_errors_total{storage_cluster="main", volume="data", op="read"}', values: 0+0x29 1+0x30}
    alert_rule_test:
      - {alertname: VarveVolumeErrors, eval_time: 29m}
      - alertname: VarveVolumeErrors
        eval_time: 31m
        exp_alerts:
          - exp_labels: {storage_cluster: main, volume: data, severity: critical}
            exp_annotations: {summary: "Commands to volume data have failed."}
  - interval: 1m
    input_series:
      - {series: 'varve_ready{instance="plane"}', values: 1+0x29 0+0x30}
      - {series: 'varve_build_info{instance="plane", role="control-plane"}', values: 1+0x60}
      - {series: 'varve_ready{instance="node"}', values: 1+0x60}
    alert_rule_test:
      - {alertname: VarveNoControlPlane, eval_time: 34m}
      - alertname: VarveNoControlPlane
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No control plane leads, so no volume can fail over."}
  - interval: 1m
    input_series:
      - {series: 'up{job="varve", instance="a"}', values: 1+0x29 0+0x30}
    alert_rule_test:
      - {alertname: VarveDaemonDown, eval_time: 39m}
      - alertname: VarveDaemonDown
        eval_time: 41m
        exp_alerts:
          - exp_labels: {job: varve, instance: a, severity: warning}
            exp_annotations: {summary: "a does not answer scrapes."}
  - interval: 1m
    input_series:
      - {series: 'varve_backup_age_seconds{policy="p"}', values: 100+0x29 130+60x30}
      - {series: 'varve_backup_interval_seconds{policy="p"}', values: 60+0x60}
      - {series: 'varve_replication_lag_seconds{volume="v"}', values: 20+0x29 40+60x30}
      - {series: 'varve_replication_interval_seconds{volume="v"}', values: 10+0x60}
    alert_rule_test:
      - {alertname: VarveBackupsLate, eval_time: 44m}
      - {alertname: VarveReplicationLate, eval_time: 44m}
      - alertname: VarveBackupsLate
        eval_time: 46m
        exp_alerts:
          - exp_labels: {policy: p, severity: warning}
            exp_annotations: {summary: "Policy p has completed no backup for two of its intervals."}
      - alertname: VarveReplicationLate
        eval_time: 46m
        exp_alerts:
          - exp_labels: {volume: v, severity: warning}
            exp_annotations: {summary: "The replica of volume v is falling behind."}
