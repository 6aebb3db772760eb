# Four workers with one blank drive each. Volumes are coded 2+1, and survive the loss of any worker.
# Put in the names of your workers and drives.
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageCluster
metadata:
  name: main
spec:
  deviceClass: LogicalBlock
  stripe: {dataChunks: 2, parityChunks: 1}
  storageNodes:
    imagePullPolicy: IfNotPresent
    nodeProvisioningBudget: 2
---
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageNode
metadata:
  name: main-1
spec:
  clusterRef: main
  workerNode: worker-1
  config:
    deviceNames: [/dev/nvme1n1]
---
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageNode
metadata:
  name: main-2
spec:
  clusterRef: main
  workerNode: worker-2
  config:
    deviceNames: [/dev/nvme1n1]
---
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageNode
metadata:
  name: main-3
spec:
  clusterRef: main
  workerNode: worker-3
  config:
    deviceNames: [/dev/nvme1n1]
---
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageNode
metadata:
  name: main-4
spec:
  clusterRef: main
  workerNode: worker-4
  config:
    deviceNames: [/dev/nvme1n1]
