# A second pool, and a class that makes mirrored ext4 volumes in it, which outlast their claims.
apiVersion: storage.simplyblock.io/v1alpha2
kind: StoragePool
metadata:
  name: databases
spec:
  clusterRef: main
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: databases
  labels:
    storage.simplyblock.io/namespace: varve
    storage.simplyblock.io/cluster: main
    storage.simplyblock.io/pool: databases
provisioner: csi.simplyblock.io
parameters:
  cluster_id: main
  pool_name: databases
  distr_ndcs: "1"
  distr_npcs: "1"
  max_size: 2Ti
  csi.storage.k8s.io/fstype: ext4
  tune2fs_reserved_blocks: "0"
mountOptions: [noatime, discard]
reclaimPolicy: Retain
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
