# On a hub: the claims of a consistency group, from their replicas, in the namespace bubble of another cluster.
apiVersion: storage.simplyblock.io/v1alpha2
kind: TestFailover
metadata:
  name: rehearsal
spec:
  scope: Group
  sourceCluster: home
  sourceRef: orders
  bubbleCluster: away
  ttlSeconds: 3600
