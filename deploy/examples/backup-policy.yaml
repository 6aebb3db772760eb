# Backs up the claims of its namespace that have the label. The StorageCluster needs a spec.backup.
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageBackupPolicy
metadata:
  name: hourly
spec:
  clusterRef: main
  claimSelector:
    matchLabels: {backup: hourly}
  schedule: 1h,24 1d,7
