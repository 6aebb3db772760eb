# A cluster that survives the loss of two racks, and the first of its eight or more nodes.
# A node without deviceNames takes every blank NVMe drive of its worker that passes the filters.
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageCluster
metadata:
  name: racks
spec:
  stripe: {dataChunks: 4, parityChunks: 2}
  enableFailureDomains: true
  # Other than those of a cluster on the same workers.
  nvmfBasePort: 4520
  rpcBasePort: 8180
  maxConcurrentWorkerRestarts: 2
  warningThreshold: {capacity: 70}
  criticalThreshold: {capacity: 85}
  storageNodes:
    dataInterfaces: [bond0]
    tolerations: [{key: dedicated, value: storage, effect: NoSchedule}]
---
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageNode
metadata:
  name: racks-a1
spec:
  clusterRef: racks
  workerNode: storage-a1
  config:
    failureDomain: rack-a
    spdkSystemMemory: 4G
    driveSizeRange: 1T-16T
    pcieDenyList: ["0000:01:00.0"]
