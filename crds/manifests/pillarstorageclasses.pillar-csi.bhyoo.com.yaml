# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pillarstorageclasses.pillar-csi.bhyoo.com
spec:
  group: pillar-csi.bhyoo.com
  names:
    kind: PillarStorageClass
    plural: pillarstorageclasses
    singular: pillarstorageclass
    categories:
    - varve
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.storeRef
      name: Store
      type: string
    - jsonPath: .spec.protocolRef
      name: Protocol
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A PillarStore and a PillarProtocol, as a StorageClass.
        properties:
          spec:
            properties:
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
              overrides:
                description: Of the store and the protocol, for volumes that are made from now on.
                properties:
                  backend:
                    properties:
                      lvm:
                        properties:
                          provisioningMode:
                            enum:
                            - linear
                            - thin
                            type: string
                        type: object
                      zfs:
                        properties:
                          properties:
                            additionalProperties:
                              type: string
                            description: Each takes the place of the one with its key.
                            type: object
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: set either zfs or lvm
                      rule: has(self.zfs) != has(self.lvm)
                  protocol:
                    properties:
                      nvmeofTcp:
                        properties:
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
                type: object
              protocolRef:
                maxLength: 253
                minLength: 1
                type: string
              storageClass:
                description: The StorageClass is made anew when this or mountOptions change.
                properties:
                  allowVolumeExpansion:
                    description: "Unset, it is true: every backend grows volumes that are in use."
                    type: boolean
                  name:
                    description: Unset, it is this resource's.
                    maxLength: 253
                    minLength: 1
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                  reclaimPolicy:
                    default: Delete
                    enum:
                    - Delete
                    - Retain
                    type: string
                  volumeBindingMode:
                    default: Immediate
                    enum:
                    - Immediate
                    - WaitForFirstConsumer
                    type: string
                type: object
              storeRef:
                maxLength: 253
                minLength: 1
                type: string
            required:
            - protocolRef
            - storeRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .storeRef
              message: cannot be changed
              rule: "(has(oldSelf.storeRef)) ? (has(self.storeRef)) && self.storeRef == oldSelf.storeRef : !(has(self.storeRef))"
            - fieldPath: .protocolRef
              message: cannot be changed
              rule: "(has(oldSelf.protocolRef)) ? (has(self.protocolRef)) && self.protocolRef == oldSelf.protocolRef : !(has(self.protocolRef))"
            - fieldPath: .storageClass.name
              message: cannot be changed
              rule: "(has(oldSelf.storageClass) && has(oldSelf.storageClass.name)) ? (has(self.storageClass) && has(self.storageClass.name)) && self.storageClass.name == oldSelf.storageClass.name : !(has(self.storageClass) && has(self.storageClass.name))"
          status:
            properties:
              conditions:
                description: StoreReady, ProtocolValid, Compatible, StorageClassCreated and Ready.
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
              storageClassName:
                type: string
            type: object
        required:
        - spec
        title: PillarStorageClass
        type: object
    served: true
    storage: true
    subresources:
      status: {}
