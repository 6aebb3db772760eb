# A claim or a class joins with the annotation storage.simplyblock.io/replication-policy: often
apiVersion: storage.simplyblock.io/v1alpha1
kind: ReplicationPair
metadata:
  name: offsite
spec:
  sourceCluster: main
  targetCluster: standby
---
apiVersion: storage.simplyblock.io/v1alpha1
kind: ReplicationPolicy
metadata:
  name: often
spec:
  pairRef: offsite
  interval: 5m
