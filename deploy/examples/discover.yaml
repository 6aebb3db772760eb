# Looks for blank, unused disks on every worker, and writes the ClusterDeploymentConfig `first` for you to review.
apiVersion: storage.simplyblock.io/v1alpha2
kind: OperatorOps
metadata:
  name: discover
spec:
  action: Discover
  discover:
    configName: first
    # Without this, it looks for NVMe drives, and names them by PCI address.
    enableLogicalBlockDevices: true
    deviceFilter:
      driveSizeRange: 100G-30T
