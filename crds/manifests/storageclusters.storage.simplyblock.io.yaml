# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storageclusters.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageCluster
    plural: storageclusters
    shortNames:
    - stc
    singular: storagecluster
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.erasureCodingScheme
      name: Scheme
      type: string
    - jsonPath: .status.maxFaultTolerance
      name: Tolerates
      type: integer
    - jsonPath: .status.uuid
      name: UUID
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha2
    schema:
      openAPIV3Schema:
        description: Storage nodes that erasure-code volumes across their devices.
        properties:
          spec:
            properties:
              allowCompact:
                description: >-
                  Activates the cluster with max(k+m, 2m+1) nodes in place of k+2m, which may
                  leave none to repair onto.
                type: boolean
              allowPair:
                description: >-
                  Activates a 1+1 cluster with two nodes. Only a pool with minCopies 1 then
                  serves with one of them down.
                type: boolean
              backup:
                description: The bucket for backups.
                properties:
                  bucket:
                    description: NAME, or NAME/PREFIX.
                    type: string
                  credentialsSecretRef:
                    description: Holds access_key_id and secret_access_key, and ca.crt if the endpoint needs one.
                    properties:
                      name:
                        description: A Secret in the same namespace.
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                  endpoint:
                    pattern: ^https?://[a-zA-Z0-9.-]+(:[0-9]{1,5})?(/.*)?$
                    type: string
                  region:
                    type: string
                required:
                - bucket
                - credentialsSecretRef
                - endpoint
                type: object
              clientDataIfname:
                description: >-
                  The interface on which hosts reach the nodes. Unset, it is the one on which
                  they reach each other.
                type: string
              clientNetworks:
                description: >-
                  CIDRs. Hosts reach a node at its address in one of these, in place of
                  clientDataIfname.
                items:
                  maxLength: 43
                  type: string
                maxItems: 64
                type: array
              criticalThreshold:
                description: When it raises the alarm.
                properties:
                  capacity:
                    description: The percentage of the fullest device that is in use.
                    format: int32
                    maximum: 100.0
                    minimum: 1.0
                    type: integer
                  provisionedCapacity:
                    description: >-
                      The sizes of all volumes with their parity, as a percentage of all devices. It
                      may be over 100.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                type: object
              deviceClass:
                default: NVMe
                description: "How nodes name their devices: NVMe drives by PCI address, or any block device by path."
                enum:
                - NVMe
                - LogicalBlock
                type: string
              disableDataRealignment:
                description: Asks for no rebalance after volumes have moved.
                type: boolean
              enableAtomicity4K:
                default: false
                description: A 4 KiB write is atomic whatever this says.
                type: boolean
              enableChecksumValidation:
                default: false
                description: Checksums are validated whatever this says.
                type: boolean
              enableFailureDomains:
                description: Every node has to name its failure domain. Otherwise each worker is one.
                type: boolean
              enableNodeAffinity:
                description: >-
                  Keeps more of a volume on the node that serves it, and there copies what is
                  read often into free room.
                type: boolean
              enablePeerTLS:
                description: The storage nodes use TLS with each other.
                type: boolean
              enableVolumeAutoPlacement:
                description: Moves volumes away from nodes that have become slow.
                type: boolean
              encryptAllVolumes:
                description: Every new volume is encrypted, whatever its pool and its class say.
                type: boolean
              fabricType:
                description: tcp, the only one.
                type: string
              keyRotation:
                description: Replaces the key that wraps those keys on a schedule. No data is rewritten.
                properties:
                  enabled:
                    default: false
                    type: boolean
                  schedule:
                    description: A cron expression in UTC. Weekly if unset.
                    maxLength: 128
                    type: string
                type: object
              kms:
                description: Where the keys of encrypted volumes are kept.
                properties:
                  vault:
                    properties:
                      endpoint:
                        pattern: ^https?://[a-zA-Z0-9.-]+(:[0-9]{1,5})?(/.*)?$
                        type: string
                      profile:
                        description: >-
                          Logs in by the entries PROFILE.role and so on of the Secret varve-vault, and by
                          no others.
                        maxLength: 63
                        pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                        type: string
                    required:
                    - endpoint
                    type: object
                type: object
              maxConcurrentWorkerRestarts:
                default: 1
                description: >-
                  The most workers whose nodes an update restarts at once. The scheme may allow
                  fewer.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                type: integer
              maxSubsystemCount:
                description: A node that serves this many volumes is given no new one.
                format: int32
                maximum: 4096.0
                minimum: 1.0
                type: integer
              minHugePagesSize:
                description: "Has no meaning: Varve uses no huge pages."
                type: string
              nvmfBasePort:
                default: 4420
                description: A node serves NVMe/TCP on this port plus its slot.
                format: int32
                maximum: 65535.0
                minimum: 1024.0
                type: integer
              peerNetworks:
                description: >-
                  CIDRs. Nodes reach each other at their addresses in these, in place of the data
                  interfaces.
                items:
                  maxLength: 43
                  type: string
                maxItems: 64
                type: array
              rpcBasePort:
                default: 8080
                description: A node serves its peers on this port plus its slot.
                format: int32
                maximum: 65535.0
                minimum: 1024.0
                type: integer
              snodeApiPort:
                default: 50001
                description: A node serves its metrics and health on this port plus its slot.
                format: int32
                maximum: 65535.0
                minimum: 1024.0
                type: integer
              storageNodes:
                description: The DaemonSet that the nodes run in.
                properties:
                  containerResources:
                    properties:
                      claims:
                        items:
                          properties:
                            name:
                              type: string
                            request:
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                        type: object
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                        type: object
                    type: object
                  dataInterfaces:
                    description: The nodes reach each other on the first of these that has an address.
                    items:
                      type: string
                    type: array
                  enableBlockFormat:
                    description: >-
                      Erases what the devices in a new node's deviceNames hold, unless that is
                      Varve's data.
                    type: boolean
                  enableCpuTopology:
                    description: Keeps each node on the cores of its NUMA socket.
                    type: boolean
                  enableFormat4K:
                    description: "Has no meaning: Varve writes 4 KiB blocks to drives of any sector size."
                    type: boolean
                  enableJournalDevice:
                    description: Keeps the journals on each node's smallest device.
                    type: boolean
                  enableKubeletConfiguration:
                    description: "Has no meaning: Varve needs no change to the kubelet."
                    type: boolean
                  image:
                    description: Unset, it is the control plane's.
                    type: string
                  imagePullPolicy:
                    default: Always
                    enum:
                    - Always
                    - Never
                    - IfNotPresent
                    type: string
                  initContainerResources:
                    properties:
                      claims:
                        items:
                          properties:
                            name:
                              type: string
                            request:
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                        type: object
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                        type: object
                    type: object
                  mgmtInterface:
                    description: >-
                      The interface for the nodes if no data interface is named. Unset, they use the
                      worker's address.
                    type: string
                  nodeProvisioningBudget:
                    default: 1
                    description: How many workers may be joining at once.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                  nodesPerSocket:
                    default: 1
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                  openshift:
                    description: "Has no meaning: Varve needs no machine configuration."
                    properties:
                      machineConfigPool:
                        default: worker
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                    type: object
                  reservedSystemCPU:
                    description: Cores that nodes stay off, such as 0,1 or 0-3.
                    pattern: ^[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*$
                    type: string
                  socketsToUse:
                    description: >-
                      The NUMA sockets that get nodes. With nodesPerSocket, it gives the slots of a
                      worker.
                    items:
                      type: string
                    type: array
                  tolerations:
                    items:
                      properties:
                        effect:
                          type: string
                          enum:
                          - ""
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                        key:
                          type: string
                        operator:
                          type: string
                          enum:
                          - ""
                          - Equal
                          - Exists
                          - Gt
                          - Lt
                        tolerationSeconds:
                          format: int64
                          type: integer
                        value:
                          type: string
                      type: object
                    type: array
                  ubuntuHost:
                    description: "Has no meaning: nodes run alike on every distribution."
                    type: boolean
                type: object
              stripe:
                description: The scheme of volumes whose class names none. Unset, it is 2+1.
                properties:
                  dataChunks:
                    description: "k: the data strips of a row. Unset, it is 2."
                    format: int32
                    maximum: 255.0
                    minimum: 1.0
                    type: integer
                  parityChunks:
                    description: "m: how many failure domains may be lost. Unset, it is 1."
                    format: int32
                    maximum: 255.0
                    minimum: 0.0
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: dataChunks+parityChunks is one of 1+0, 1+1, 2+1, 4+1, 1+2, 2+2 and 4+2
                  rule: "[self.?dataChunks.orValue(2), self.?parityChunks.orValue(1)] in [[1,0], [1,1], [2,1], [4,1], [1,2], [2,2], [4,2]]"
              vcpuCount:
                description: >-
                  The threads of a node's data path. It gets at most 64, and one for each 128M of
                  its memory cap.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                type: integer
              volumeAutoPlacement:
                properties:
                  baselineColdStart:
                    description: >-
                      Whether a node with too few samples is left out or, if unset, judged by those
                      that it has.
                    enum:
                    - PartialWindow
                    - Defer
                    type: string
                  baselineMinSamples:
                    description: Unset, it is 6.
                    format: int32
                    minimum: 0.0
                    type: integer
                  baselineOutlierK:
                    description: >-
                      A sample further than this many scaled median deviations from the median is
                      dropped. Unset, it is 3.
                    format: double
                    type: number
                  baselineStrategy:
                    description: Whether the baseline is one early measurement or, if unset, the recent ones.
                    enum:
                    - RollingWindow
                    - Benchmark
                    type: string
                  baselineWindow:
                    description: Unset, it is 6h.
                    pattern: ^([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h))+$
                    type: string
                  defaultCoolDownSeconds:
                    description: How long a volume stays after a move. Unset, it is 600.
                    format: int32
                    minimum: 0.0
                    type: integer
                  disableMigration:
                    description: Decides what to move, and moves nothing.
                    type: boolean
                  enableLatencyBenchmark:
                    description: "Has no meaning: latency is that of hosts' own commands."
                    type: boolean
                  evaluationInterval:
                    description: Unset, it is 60s.
                    pattern: ^([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h))+$
                    type: string
                  imbalanceThreshold:
                    description: >-
                      By how many percent a node has to be slower than its baseline to give volumes
                      up. Unset, it is 80.
                    format: int32
                    minimum: 0.0
                    type: integer
                  iopsWeight:
                    description: What an operation a second counts towards a volume's load. Unset, it is 1.
                    format: double
                    type: number
                  latencyBenchmarkInterval:
                    description: The time between the samples of a baseline. Unset, it is 5m.
                    pattern: ^([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h))+$
                    type: string
                  maxVolumeMigrationsPerCycle:
                    description: Unset, it is 10.
                    format: int32
                    minimum: 0.0
                    type: integer
                  metricsBackend:
                    description: Where the load is read. Unset, it is Prometheus.
                    enum:
                    - Prometheus
                    - ControlPlane
                    - Uniform
                    type: string
                  minHotColdDifferencePct:
                    description: By how many points less the node that takes them has to be. Unset, it is 20.
                    format: int32
                    minimum: 0.0
                    type: integer
                  prometheusURL:
                    type: string
                  storageNodeCandidateCount:
                    description: How many of the slowest nodes are considered. Unset, it is 3.
                    format: int32
                    minimum: 0.0
                    type: integer
                  throughputWeight:
                    description: What a megabyte a second counts. Unset, it is 0.1.
                    format: double
                    type: number
                type: object
              volumeMigrationSettings:
                properties:
                  dataRealignment:
                    properties:
                      interval:
                        description: The least time between two. Unset, it is 10m.
                        pattern: ^([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h))+$
                        type: string
                      minMoves:
                        description: How many volumes have to move before one. Unset, it is 1.
                        format: int32
                        minimum: 1.0
                        type: integer
                    type: object
                  rebalancerImage:
                    description: "Has no meaning: latency is that of hosts' own commands, and no job measures it."
                    type: string
                type: object
              warningThreshold:
                description: When the cluster warns that it is filling up.
                properties:
                  capacity:
                    description: The percentage of the fullest device that is in use.
                    format: int32
                    maximum: 100.0
                    minimum: 1.0
                    type: integer
                  provisionedCapacity:
                    description: >-
                      The sizes of all volumes with their parity, as a percentage of all devices. It
                      may be over 100.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                type: object
            type: object
            x-kubernetes-validations:
            - fieldPath: .stripe
              message: cannot be changed
              rule: "(has(oldSelf.stripe)) ? (has(self.stripe)) && self.stripe == oldSelf.stripe : !(has(self.stripe))"
            - fieldPath: .fabricType
              message: cannot be changed
              rule: "(has(oldSelf.fabricType)) ? (has(self.fabricType)) && self.fabricType == oldSelf.fabricType : !(has(self.fabricType))"
            - fieldPath: .nvmfBasePort
              message: cannot be changed
              rule: "(has(oldSelf.nvmfBasePort)) ? (has(self.nvmfBasePort)) && self.nvmfBasePort == oldSelf.nvmfBasePort : !(has(self.nvmfBasePort))"
            - fieldPath: .rpcBasePort
              message: cannot be changed
              rule: "(has(oldSelf.rpcBasePort)) ? (has(self.rpcBasePort)) && self.rpcBasePort == oldSelf.rpcBasePort : !(has(self.rpcBasePort))"
            - fieldPath: .snodeApiPort
              message: cannot be changed
              rule: "(has(oldSelf.snodeApiPort)) ? (has(self.snodeApiPort)) && self.snodeApiPort == oldSelf.snodeApiPort : !(has(self.snodeApiPort))"
            - fieldPath: .enableFailureDomains
              message: cannot be changed
              rule: "(has(oldSelf.enableFailureDomains)) ? (has(self.enableFailureDomains)) && self.enableFailureDomains == oldSelf.enableFailureDomains : !(has(self.enableFailureDomains))"
            - fieldPath: .enableNodeAffinity
              message: cannot be changed
              rule: "(has(oldSelf.enableNodeAffinity)) ? (has(self.enableNodeAffinity)) && self.enableNodeAffinity == oldSelf.enableNodeAffinity : !(has(self.enableNodeAffinity))"
            - fieldPath: .enableChecksumValidation
              message: cannot be changed
              rule: "(has(oldSelf.enableChecksumValidation)) ? (has(self.enableChecksumValidation)) && self.enableChecksumValidation == oldSelf.enableChecksumValidation : !(has(self.enableChecksumValidation))"
            - fieldPath: .enableAtomicity4K
              message: cannot be changed
              rule: "(has(oldSelf.enableAtomicity4K)) ? (has(self.enableAtomicity4K)) && self.enableAtomicity4K == oldSelf.enableAtomicity4K : !(has(self.enableAtomicity4K))"
            - fieldPath: .deviceClass
              message: cannot be changed
              rule: "(has(oldSelf.deviceClass)) ? (has(self.deviceClass)) && self.deviceClass == oldSelf.deviceClass : !(has(self.deviceClass))"
            - fieldPath: .storageNodes.enableJournalDevice
              message: cannot be changed
              rule: "(has(oldSelf.storageNodes) && has(oldSelf.storageNodes.enableJournalDevice)) ? (has(self.storageNodes) && has(self.storageNodes.enableJournalDevice)) && self.storageNodes.enableJournalDevice == oldSelf.storageNodes.enableJournalDevice : !(has(self.storageNodes) && has(self.storageNodes.enableJournalDevice))"
            - fieldPath: .storageNodes.enableFormat4K
              message: cannot be changed
              rule: "(has(oldSelf.storageNodes) && has(oldSelf.storageNodes.enableFormat4K)) ? (has(self.storageNodes) && has(self.storageNodes.enableFormat4K)) && self.storageNodes.enableFormat4K == oldSelf.storageNodes.enableFormat4K : !(has(self.storageNodes) && has(self.storageNodes.enableFormat4K))"
            - fieldPath: .storageNodes.enableBlockFormat
              message: cannot be changed
              rule: "(has(oldSelf.storageNodes) && has(oldSelf.storageNodes.enableBlockFormat)) ? (has(self.storageNodes) && has(self.storageNodes.enableBlockFormat)) && self.storageNodes.enableBlockFormat == oldSelf.storageNodes.enableBlockFormat : !(has(self.storageNodes) && has(self.storageNodes.enableBlockFormat))"
          status:
            properties:
              activeOpsRef:
                description: The operation that has the lock on it.
                type: string
              clusterName:
                description: Its name in the control plane.
                type: string
              configured:
                description: Whether it has been activated.
                type: boolean
              erasureCodingScheme:
                description: As in 2x1.
                type: string
              failureDomains:
                description: Each label that a node has had, with a number that it keeps.
                items:
                  properties:
                    index:
                      format: int32
                      minimum: 0.0
                      type: integer
                    name:
                      maxLength: 63
                      minLength: 1
                      type: string
                  required:
                  - index
                  - name
                  type: object
                maxItems: 256
                type: array
              lastDataRealignmentAt:
                format: date-time
                type: string
              maxConcurrentWorkerRestarts:
                description: The lesser of that and the spec's limit.
                format: int32
                minimum: 0.0
                type: integer
              maxFaultTolerance:
                description: How many more failure domains may be lost without losing data.
                format: int32
                minimum: 0.0
                type: integer
              message:
                description: Why it is in this phase, or what it waits for.
                type: string
              nqn:
                description: "Unset: each volume has an NQN, and the cluster has none."
                type: string
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Creating
                - Provisioning
                - Activating
                - Online
                - Shrinking
                - Rebalancing
                - Degraded
                - Unavailable
                - Suspended
                type: string
              provisioningSlots:
                description: The workers that are joining.
                items:
                  properties:
                    node:
                      description: The StorageNode that holds it.
                      type: string
                    takenAt:
                      format: date-time
                      type: string
                    worker:
                      type: string
                  required:
                  - node
                  - worker
                  type: object
                maxItems: 64
                type: array
              realignedGeneration:
                description: The count of moves that the last realignment covered.
                format: int64
                type: integer
              rebalancing:
                type: boolean
              rebalancingMetrics:
                properties:
                  avgDeviationPct:
                    format: double
                    type: number
                  coolestNodeUUID:
                    type: string
                  hottestNodeUUID:
                    type: string
                  imbalancePercent:
                    format: double
                    type: number
                  lastEvaluatedAt:
                    format: date-time
                    type: string
                  lastMigrationAt:
                    format: date-time
                    type: string
                  maxDeviationPct:
                    format: double
                    type: number
                  nodeMetrics:
                    items:
                      properties:
                        lastUpdated:
                          format: date-time
                          type: string
                        latencyDeviationPct:
                          format: double
                          type: number
                        nodeUUID:
                          type: string
                        volumeCount:
                          format: int32
                          minimum: 0.0
                          type: integer
                      type: object
                    type: array
                type: object
              status:
                description: Its health, as `varve status` gives it.
                type: string
              step:
                description: Set until the cluster is activated.
                properties:
                  deadline:
                    description: When it will have taken too long.
                    format: date-time
                    type: string
                  state:
                    description: The step that is under way.
                    type: string
                required:
                - state
                type: object
              tasks:
                description: The oldest tasks that have not ended.
                items:
                  properties:
                    id:
                      type: string
                    retry:
                      description: "Unset: a task goes on where it was, and is never started over."
                      format: int32
                      minimum: 0.0
                      type: integer
                    status:
                      description: running, or suspended while it waits.
                      type: string
                    type:
                      description: repair, drain, rebalance, migrate or scrub.
                      type: string
                  required:
                  - id
                  type: object
                maxItems: 20
                type: array
              uuid:
                description: Its id in the control plane. Once it is set, the cluster is never created anew.
                type: string
              volumeMoveGeneration:
                description: Counts the moves of volumes.
                format: int64
                type: integer
            type: object
        required:
        - spec
        title: StorageCluster
        type: object
        x-kubernetes-validations:
        - message: the name has at most 55 characters
          rule: self.metadata.name.size() <= 55
    served: true
    storage: true
    subresources:
      status: {}
