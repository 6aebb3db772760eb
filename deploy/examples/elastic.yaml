# A cluster of every blank disk on the workers with this label, and two classes. The chart needs elastic.enabled.
apiVersion: storage.deckhouse.io/v1alpha1
kind: ElasticCluster
metadata: {name: elastic}
spec:
  storage:
    nodeSelector:
      matchLabels: {varve.io/storage: "true"}
    blockDeviceSelector: {}
    encrypted: true
    keyRotation: {enabled: true, schedule: "@monthly"}
---
apiVersion: storage.deckhouse.io/v1alpha1
kind: ElasticStorageClass
metadata: {name: block}
spec: {clusterRef: elastic, type: RBD}
---
apiVersion: storage.deckhouse.io/v1alpha1
kind: ElasticStorageClass
metadata: {name: shared}
spec: {clusterRef: elastic, type: CephFS, replication: ErasureCodedCompact}
