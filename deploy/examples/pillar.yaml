# Thin volumes from a volume group of one worker. The chart needs pillar.enabled, and that pool in pillar.agent.backends.
apiVersion: pillar-csi.bhyoo.com/v1alpha1
kind: PillarAgent
metadata: {name: shelf}
spec:
  nodeRef: {name: worker-1}
---
apiVersion: pillar-csi.bhyoo.com/v1alpha1
kind: PillarStore
metadata: {name: data}
spec:
  agentRef: shelf
  backend:
    lvm: {volumeGroup: data, thinPool: thin, provisioningMode: thin}
---
apiVersion: pillar-csi.bhyoo.com/v1alpha1
kind: PillarProtocol
metadata: {name: nvme}
spec:
  protocol:
    nvmeofTcp: {port: 4421, acl: true}
---
apiVersion: pillar-csi.bhyoo.com/v1alpha1
kind: PillarStorageClass
metadata: {name: lvm-thin}
spec:
  storeRef: data
  protocolRef: nvme
  filesystem: {fsType: xfs, mountOptions: [noatime]}
