# Rules for Prometheus. `promtool test rules alerts.test.yaml` tests them, and docs/runbook.md says what to do.
groups:
  - name: varve
    rules:
      - alert: VarveUnavailable
        expr: 'varve_cluster_health{health="unavailable"} == 1'
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Some volumes of {{ $labels.storage_cluster }} make their hosts wait."}
      - alert: VarveDegraded
        expr: 'varve_cluster_health{health="degraded"} == 1'
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.storage_cluster }} has less redundancy than its scheme gives."}
      - alert: VarveNodeDown
        expr: 'varve_node_online == 0 unless varve_node_stopped == 1'
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Node {{ $labels.node }} is offline, and was not told to stop."}
      - alert: VarveDeviceDown
        expr: 'varve_device_online == 0 and on (storage_cluster, node) varve_node_online == 1'
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Device {{ $labels.path }} of node {{ $labels.node }} cannot be used."}
      - alert: VarveFillingUp
        expr: 'varve_cluster_capacity{level="warning"} == 1'
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A device of {{ $labels.storage_cluster }} is past the warning threshold."}
      - alert: VarveNearlyFull
        expr: 'max by (storage_cluster) (varve_cluster_capacity{level=~"critical|full"}) == 1'
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.storage_cluster }} is about to refuse writes, or does."}
      - alert: VarveRepairStuck
        expr: 'varve_tasks_waiting{kind="repair"} > 0'
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A repair in {{ $labels.storage_cluster }} cannot go on."}
      - alert: VarveDataLost
        expr: 'sum by (storage_cluster) (varve_tasks_lost_shards) > 0'
        labels: {severity: critical}
        annotations: {summary: "A task in {{ $labels.storage_cluster }} could not make some shards whole."}
      - alert: VarveVolumeErrors
        expr: 'sum by (storage_cluster, volume) (increase(varve_volume_errors_total[10m])) > 0'
        labels: {severity: critical}
        annotations: {summary: "Commands to volume {{ $labels.volume }} have failed."}
      - alert: VarveBackupsLate
        expr: 'varve_backup_age_seconds > 2 * varve_backup_interval_seconds'
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Policy {{ $labels.policy }} has completed no backup for two of its intervals."}
      - alert: VarveReplicationLate
        expr: 'varve_replication_lag_seconds > 3 * varve_replication_interval_seconds or varve_replication_stuck == 1'
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The replica of volume {{ $labels.volume }} is falling behind."}
      - alert: VarveNoControlPlane
        expr: 'absent(varve_ready == 1 and on (instance) varve_build_info{role="control-plane"})'
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No control plane leads, so no volume can fail over."}
      - alert: VarveDaemonDown
        expr: 'up{job="varve"} == 0'
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} does not answer scrapes."}
