# Makes a claim in its namespace. `kubectl --namespace varve get storagebackups` lists the ids.
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageBackupOps
metadata:
  name: data-restored
spec:
  clusterRef: main
  backupRef: 00000000-0000-0000-0000-000000000000
  action: Restore
  restore:
    claimName: data-restored
    targetPool: main-default
