# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pillarvolumestates.pillar-csi.bhyoo.com
spec:
  group: pillar-csi.bhyoo.com
  names:
    kind: PillarVolumeState
    plural: pillarvolumestates
    singular: pillarvolumestate
    categories:
    - varve
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.agentRef
      name: Agent
      type: string
    - jsonPath: .spec.claimRef.name
      name: Claim
      type: string
    - jsonPath: .status.publishedNodes[*].nodeID
      name: Worker
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          The CSI driver's record of a volume in an LVM or ZFS pool, written before each
          step that it takes.
        properties:
          spec:
            properties:
              agentRef:
                minLength: 1
                type: string
              agentVolumeID:
                description: POOL/NAME.
                minLength: 1
                type: string
              backendType:
                description: lvm-lv or zfs-zvol.
                type: string
              capacityBytes:
                description: The size that was asked for at first.
                format: int64
                minimum: 0.0
                type: integer
              claimRef:
                description: The claim that it was made for.
                properties:
                  name:
                    type: string
                  namespace:
                    type: string
                  uid:
                    description: Unset if the claim was gone already.
                    type: string
                required:
                - name
                - namespace
                type: object
              protocolType:
                description: nvmeof-tcp.
                type: string
              resolved:
                description: What all the layers said at the first attempt. Every retry uses this.
                properties:
                  backend:
                    properties:
                      lvm:
                        properties:
                          provisioningMode:
                            default: linear
                            description: Only thin volumes have snapshots. They need a thinPool.
                            enum:
                            - linear
                            - thin
                            type: string
                          thinPool:
                            description: It has to be the one that the agent was given.
                            maxLength: 127
                            type: string
                          volumeGroup:
                            maxLength: 127
                            minLength: 1
                            type: string
                        required:
                        - volumeGroup
                        type: object
                      zfs:
                        properties:
                          parentDataset:
                            description: It has to be the one that the agent was given.
                            maxLength: 127
                            type: string
                          pool:
                            maxLength: 127
                            minLength: 1
                            type: string
                          properties:
                            additionalProperties:
                              type: string
                            description: For each new volume, such as compression or volblocksize.
                            type: object
                          volumeType:
                            default: zvol
                            enum:
                            - zvol
                            type: string
                        required:
                        - pool
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: set either zfs or lvm
                      rule: has(self.zfs) != has(self.lvm)
                  filesystem:
                    description: >-
                      A list that is left out is inherited from the layer below, and an empty one
                      clears it.
                    properties:
                      fsType:
                        default: ext4
                        enum:
                        - xfs
                        - ext4
                        type: string
                      mkfsOptions:
                        description: Flags that shape a new filesystem, and their values. No shell sees them.
                        items:
                          maxLength: 256
                          type: string
                        maxItems: 64
                        type: array
                      mountOptions:
                        items:
                          maxLength: 256
                          type: string
                        maxItems: 64
                        type: array
                    type: object
                  protocol:
                    properties:
                      nvmeofTcp:
                        properties:
                          acl:
                            default: false
                            description: >-
                              Lets in only the workers that a volume is attached to. Without it, whoever
                              reaches the port can write.
                            type: boolean
                          ctrlLossTmo:
                            description: >-
                              The seconds after which a host gives a silent agent up, and fails I/O. Unset,
                              it never does.
                            format: int32
                            minimum: 0.0
                            type: integer
                          inCapsuleDataSize:
                            description: >-
                              The largest write that comes with its command. At most 32768 count, which is
                              also the default.
                            format: int32
                            minimum: 1024.0
                            type: integer
                          maxQueueSize:
                            description: The depth that hosts ask for each queue. They get at most 128.
                            format: int32
                            maximum: 1024.0
                            minimum: 16.0
                            type: integer
                          port:
                            default: 4420
                            format: int32
                            maximum: 65535.0
                            minimum: 1.0
                            type: integer
                          reconnectDelay:
                            description: The seconds between its attempts to reconnect. Unset or 0, it is 1.
                            format: int32
                            minimum: 0.0
                            type: integer
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: set nvmeofTcp, the only protocol
                      rule: has(self.nvmeofTcp)
                required:
                - backend
                - protocol
                type: object
              sourceID:
                description: The handle of the snapshot or the volume that it is a clone of.
                type: string
              volumeID:
                description: "The handle: AGENT/PROTOCOL/BACKEND/POOL/NAME."
                minLength: 1
                type: string
            required:
            - agentRef
            - agentVolumeID
            - backendType
            - protocolType
            - volumeID
            type: object
            x-kubernetes-validations:
            - message: the spec cannot be changed
              rule: self == oldSelf
          status:
            properties:
              backendDevicePath:
                description: Its device on the agent's machine, while it is made and not yet exported.
                type: string
              conditions:
                description: BackendCreated, ExportCreated, ExportReconciled and Ready.
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              deleting:
                default: false
                description: Once it is set, the volume is never published again.
                type: boolean
              exportInfo:
                properties:
                  address:
                    type: string
                  port:
                    format: int32
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                  targetID:
                    description: The NQN of its subsystem.
                    type: string
                  volumeRef:
                    description: The same NQN.
                    type: string
                type: object
              exportSpec:
                description: What the export is made from, also when the agent has lost it.
                properties:
                  aclEnabled:
                    type: boolean
                  bindAddress:
                    minLength: 1
                    type: string
                  inCapsuleDataSize:
                    format: int32
                    minimum: 1024.0
                    type: integer
                  port:
                    description: 0 is 4420.
                    format: int32
                    maximum: 65535.0
                    minimum: 0.0
                    type: integer
                required:
                - aclEnabled
                - bindAddress
                - port
                type: object
              format:
                description: It only ever advances. A volume that is Done is never formatted.
                enum:
                - Begun
                - Done
                type: string
              partialFailure:
                description: Set in the two partial phases.
                properties:
                  backendCreated:
                    type: boolean
                  exportCreated:
                    type: boolean
                  failedAt:
                    format: date-time
                    type: string
                  failedOperation:
                    type: string
                  message:
                    type: string
                  reason:
                    type: string
                required:
                - failedAt
                - failedOperation
                type: object
              phase:
                enum:
                - Provisioning
                - CreatePartial
                - Ready
                - ControllerPublished
                - NodeStagePartial
                - NodeStaged
                - NodePublished
                type: string
              publicationGeneration:
                default: 0
                description: >-
                  Rises with each change to publishedNodes or deleting. The agent refuses calls
                  with a lower one.
                format: int64
                minimum: 0.0
                type: integer
              publishedNodes:
                default: []
                description: >-
                  An entry is written before its worker gets access, and removed after that is
                  revoked.
                items:
                  properties:
                    accessMode:
                      description: As CSI names it.
                      type: string
                    initiatorID:
                      description: Its NQN.
                      type: string
                    nodeID:
                      description: The worker.
                      type: string
                    readonly:
                      default: false
                      type: boolean
                    revoking:
                      default: false
                      description: >-
                        Its access is being revoked. It keeps out the workers that it would keep out
                        otherwise.
                      type: boolean
                  required:
                  - accessMode
                  - initiatorID
                  - nodeID
                  type: object
                maxItems: 32
                type: array
            type: object
        required:
        - spec
        title: PillarVolumeState
        type: object
    served: true
    storage: true
    subresources:
      status: {}
