# The image that deploy/Containerfile builds. Required.
image: ""
imagePullPolicy: IfNotPresent
# If any are given, every image that a resource names has to begin with one.
allowedImagePrefixes: []
# For all of Varve's pods. Changing it restarts them.
jsonLogs: false
# On a hub of Open Cluster Management: lets the operator put objects on managed clusters, for drills and deployments.
hub: false

# ElasticCluster and ElasticStorageClass, with an inventory of every worker's disks. See docs/elastic.md.
elastic:
  enabled: false

# Volumes in LVM and ZFS pools that exist. See docs/pillar.md.
pillar:
  enabled: false
  agent:
    # The pools of the agents on workers: {lvm: {volumeGroup: VG, thinPool: LV}} or {zfs: {pool: POOL, parentDataset: PATH}}.
    backends: []

operator:
  replicas: 1
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  nodeSelector: {}
  tolerations: []
  # For a cluster whose pods have IPv6 addresses.
  ipv6: false

certificates:
  # They are renewed with a third of this left.
  days: 365
  # A ClusterIssuer of cert-manager. Without one, the operator is the authority.
  clusterIssuer: ""

controlPlane:
  # With false, apply a ControlPlane of your own, such as examples/remote-control-plane.yaml.
  create: true
  # Added to the ControlPlane's spec.source.local. More than one replica brings an etcd on three workers, and cannot be
  # chosen later.
  spec:
    replicas: 1

driver:
  create: true
  # Added to the SimplyblockDriver's spec.
  spec: {}
  kubeletDir: /var/lib/kubelet
  sidecars:
    provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
    attacher: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
    resizer: registry.k8s.io/sig-storage/csi-resizer:v2.2.1
    snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
    metadata: registry.k8s.io/sig-storage/csi-snapshot-metadata:v1.1.0
    registrar: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0
