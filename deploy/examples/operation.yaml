# Restarts a node, as soon as the volumes can do without it.
apiVersion: storage.simplyblock.io/v1alpha2
kind: StorageNodeOps
metadata:
  name: restart-main-1
spec:
  nodeRef: main-1
  action: Restart
