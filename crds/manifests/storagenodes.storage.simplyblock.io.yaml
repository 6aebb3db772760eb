# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagenodes.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageNode
    plural: storagenodes
    shortNames:
    - sn
    singular: storagenode
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterRef
      name: Cluster
      type: string
    - jsonPath: .spec.workerNode
      name: Worker
      type: string
    - jsonPath: .spec.slot
      name: Slot
      priority: 1
      type: integer
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.resources.devices.online
      name: Devices
      type: integer
    - jsonPath: .status.resources.volumes
      name: Volumes
      type: integer
    - jsonPath: .status.failureDomain
      name: Domain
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
        description: One storage node process on a worker, and the devices that it takes.
        properties:
          spec:
            properties:
              clusterRef:
                description: The StorageCluster, in the same namespace.
                maxLength: 63
                minLength: 1
                type: string
              config:
                properties:
                  deviceNames:
                    description: >-
                      PCI addresses, paths under /dev, or names such as nvme0n1. If any is given, no
                      filter applies.
                    items:
                      maxLength: 255
                      pattern: >-
                        ^([0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]|/dev/[a-zA-Z0-9._:/-]+|[a-zA-Z0-9._-]+)$
                      type: string
                    maxItems: 64
                    type: array
                  driveSizeRange:
                    description: Takes only drives of these sizes, as in 1T-4T.
                    maxLength: 255
                    type: string
                  expand:
                    description: Data is rebalanced onto a new node whatever this says.
                    type: boolean
                  failureDomain:
                    description: The label of the nodes that fail together, such as a rack.
                    maxLength: 63
                    pattern: ^[a-zA-Z0-9]([-_.a-zA-Z0-9]*[a-zA-Z0-9])?$
                    type: string
                  journalManager:
                    description: "Not supported: a journal set follows from its volume's scheme."
                    properties:
                      count:
                        description: The members of a journal set.
                        format: int32
                        maximum: 255.0
                        minimum: 3.0
                        type: integer
                      percentPerDevice:
                        description: The part of each device that is kept for journals.
                        format: int32
                        maximum: 100.0
                        minimum: 1.0
                        type: integer
                    type: object
                  pcieAllowList:
                    description: Takes only blank drives at these PCI addresses. Only the operator may change it.
                    items:
                      type: string
                    type: array
                  pcieDenyList:
                    description: Takes no drive at these.
                    items:
                      maxLength: 255
                      type: string
                    maxItems: 64
                    type: array
                  pcieModel:
                    description: Takes only drives whose model contains this.
                    maxLength: 255
                    type: string
                  reservedSystemCPU:
                    description: Cores that the node stays off, in place of the cluster's list.
                    maxLength: 63
                    pattern: ^[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*$
                    type: string
                  sizing:
                    description: Only the operator may change it.
                    properties:
                      minHugePagesSize:
                        description: "Has no meaning: Varve uses no huge pages."
                        type: string
                      vcpuCount:
                        description: The threads of the node's data path, in place of the cluster's number.
                        format: int32
                        maximum: 65535.0
                        minimum: 1.0
                        type: integer
                    type: object
                  spdkImage:
                    description: "Has no meaning: there is no SPDK."
                    type: string
                  spdkImagePullPolicy:
                    default: Always
                    description: Has no meaning.
                    enum:
                    - Always
                    - Never
                    - IfNotPresent
                    type: string
                  spdkProxyImage:
                    description: "Has no meaning: there is no proxy."
                    type: string
                  spdkProxyImagePullPolicy:
                    default: Always
                    description: Has no meaning.
                    enum:
                    - Always
                    - Never
                    - IfNotPresent
                    type: string
                  spdkSystemMemory:
                    description: The node's memory cap, such as 4G. At least 128M; unset, it is 512M.
                    pattern: ^[0-9]+([GgMm][Ii]?[Bb]?)?$
                    type: string
                type: object
                x-kubernetes-validations:
                - fieldPath: .journalManager
                  message: cannot be changed
                  rule: "(has(oldSelf.journalManager)) ? (has(self.journalManager)) && self.journalManager == oldSelf.journalManager : !(has(self.journalManager))"
                - fieldPath: .deviceNames
                  message: cannot be changed
                  rule: "(has(oldSelf.deviceNames)) ? (has(self.deviceNames)) && self.deviceNames == oldSelf.deviceNames : !(has(self.deviceNames))"
                - fieldPath: .pcieDenyList
                  message: cannot be changed
                  rule: "(has(oldSelf.pcieDenyList)) ? (has(self.pcieDenyList)) && self.pcieDenyList == oldSelf.pcieDenyList : !(has(self.pcieDenyList))"
                - fieldPath: .pcieModel
                  message: cannot be changed
                  rule: "(has(oldSelf.pcieModel)) ? (has(self.pcieModel)) && self.pcieModel == oldSelf.pcieModel : !(has(self.pcieModel))"
                - fieldPath: .driveSizeRange
                  message: cannot be changed
                  rule: "(has(oldSelf.driveSizeRange)) ? (has(self.driveSizeRange)) && self.driveSizeRange == oldSelf.driveSizeRange : !(has(self.driveSizeRange))"
                - fieldPath: .failureDomain
                  message: cannot be changed once it is set
                  rule: "!(has(oldSelf.failureDomain)) || (has(self.failureDomain)) && self.failureDomain == oldSelf.failureDomain"
                - fieldPath: .expand
                  message: cannot be changed once it is set
                  rule: "!(has(oldSelf.expand)) || (has(self.expand)) && self.expand == oldSelf.expand"
              nodeIndex:
                description: Its place among the nodes on that socket. Only the operator may change it.
                format: int32
                maximum: 65535.0
                minimum: 0.0
                type: integer
              nodeSet:
                description: A note of where the node was declared. Nothing is looked up by it.
                maxLength: 253
                type: string
              slot:
                description: >-
                  Its place among the nodes on the worker, which is added to the cluster's ports.
                  Unset, it is 0.
                format: int32
                maximum: 63.0
                minimum: 0.0
                type: integer
              socketId:
                description: The NUMA socket. Only the operator may change it.
                type: string
              workerNode:
                description: The Kubernetes node. Only the operator may change it.
                maxLength: 253
                minLength: 1
                type: string
            required:
            - clusterRef
            - config
            - workerNode
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: cannot be changed
              rule: "(has(oldSelf.clusterRef)) ? (has(self.clusterRef)) && self.clusterRef == oldSelf.clusterRef : !(has(self.clusterRef))"
            - fieldPath: .nodeSet
              message: cannot be changed
              rule: "(has(oldSelf.nodeSet)) ? (has(self.nodeSet)) && self.nodeSet == oldSelf.nodeSet : !(has(self.nodeSet))"
            - fieldPath: .slot
              message: cannot be changed
              rule: "(has(oldSelf.slot)) ? (has(self.slot)) && self.slot == oldSelf.slot : !(has(self.slot))"
          status:
            properties:
              activeOpsRef:
                description: The operation that has the lock on it.
                type: string
              failureDomain:
                description: The failure domain that the control plane has it in.
                type: string
              health:
                description: Whether it is online with all its devices.
                type: boolean
              hostname:
                type: string
              latencyMetrics:
                properties:
                  baselineMeasuredAt:
                    format: date-time
                    type: string
                  baselineP50NS:
                    format: int64
                    minimum: 0.0
                    type: integer
                  baselineP99NS:
                    format: int64
                    minimum: 0.0
                    type: integer
                  nodeUUID:
                    type: string
                required:
                - nodeUUID
                type: object
              message:
                description: Why it is in this phase, or what it waits for.
                type: string
              nodeAddTaskID:
                description: "Unset: a node joins by dialling in, which is no task."
                type: string
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Provisioning
                - Online
                - Removing
                - Removed
                - Offline
                - Degraded
                - Failed
                type: string
              ports:
                properties:
                  lvol:
                    description: "The same: all volumes share one port."
                    format: int32
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                  management:
                    description: The address at which its peers reach it.
                    type: string
                  nvmeof:
                    format: int32
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                  rpc:
                    description: For its peers.
                    format: int32
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                type: object
              resources:
                properties:
                  capacity:
                    properties:
                      sampledAt:
                        format: date-time
                        type: string
                      totalBytes:
                        format: int64
                        minimum: 0.0
                        type: integer
                      usedBytes:
                        description: Updated when it has moved by a hundredth of the total.
                        format: int64
                        minimum: 0.0
                        type: integer
                    type: object
                  cpu:
                    description: The threads of its data path.
                    format: int32
                    minimum: 0.0
                    type: integer
                  devices:
                    properties:
                      online:
                        format: int64
                        minimum: 0.0
                        type: integer
                      total:
                        format: int64
                        minimum: 0.0
                        type: integer
                    required:
                    - online
                    - total
                    type: object
                  memory:
                    description: Its memory cap.
                    type: string
                  volumes:
                    description: The volumes that have it as their head.
                    format: int64
                    minimum: 0.0
                    type: integer
                type: object
              status:
                description: online, suspended, offline (on purpose), unreachable or removed.
                type: string
              step:
                description: Set while it joins.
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
              uptime:
                description: Unset, since it would change every second. Its pod has an age.
                type: string
              uuid:
                description: Its id in the control plane, once it has joined with a device.
                type: string
            type: object
        required:
        - spec
        title: StorageNode
        type: object
        x-kubernetes-validations:
        - message: the name has at most 128 characters
          rule: self.metadata.name.size() <= 128
    served: true
    storage: true
    subresources:
      status: {}
