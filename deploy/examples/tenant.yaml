# A pool for one team, with limits and encrypted volumes, and a class of it. A claim that names the attributes class in
# volumeAttributesClassName gets other ceilings, also while it is in use.
apiVersion: storage.simplyblock.io/v1alpha2
kind: StoragePool
metadata:
  name: shop
spec:
  clusterRef: main
  limits:
    capacity: 10Ti
    maxVolumeSize: 1Ti
    iops: 50000
    throughput: {readWrite: 1000}
  volumeDefaults:
    enableEncryption: true
    enableCompression: true
    enableDHCHAP: true
    iops: 5000
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: shop
  labels:
    storage.simplyblock.io/namespace: varve
    storage.simplyblock.io/cluster: main
    storage.simplyblock.io/pool: shop
provisioner: csi.simplyblock.io
parameters:
  cluster_id: main
  pool_name: shop
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: urgent
driverName: csi.simplyblock.io
parameters:
  max_iops: "20000"
  priority_class: high
