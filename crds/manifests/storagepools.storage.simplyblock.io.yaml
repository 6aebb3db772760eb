# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagepools.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StoragePool
    plural: storagepools
    shortNames:
    - sp
    singular: storagepool
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterRef
      name: Cluster
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.storageClassNames
      name: Classes
      type: string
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
        description: A part of a cluster that StorageClasses draw their volumes from.
        properties:
          spec:
            properties:
              allowedNodes:
                description: The only workers that may attach its volumes.
                items:
                  type: string
                type: array
              clusterRef:
                description: The StorageCluster, in the same namespace.
                maxLength: 63
                minLength: 1
                type: string
              limits:
                description: For all its volumes together.
                properties:
                  capacity:
                    description: The most that its volumes' sizes may add up to, such as 10T.
                    type: string
                  iops:
                    description: 0 is unlimited.
                    format: int64
                    minimum: 0.0
                    type: integer
                  maxVolumeSize:
                    type: string
                  throughput:
                    description: In MiB a second. 0 is unlimited.
                    properties:
                      read:
                        format: int64
                        minimum: 0.0
                        type: integer
                      readWrite:
                        format: int64
                        minimum: 0.0
                        type: integer
                      write:
                        format: int64
                        minimum: 0.0
                        type: integer
                    type: object
                type: object
              redundancy:
                description: In place of its cluster's scheme.
                properties:
                  dataChunks:
                    format: int32
                    maximum: 16.0
                    minimum: 1.0
                    type: integer
                  minCopies:
                    description: >-
                      The fewest copies with which a write is acknowledged while failure domains are
                      down.
                    format: int32
                    maximum: 5.0
                    minimum: 1.0
                    type: integer
                  parityChunks:
                    format: int32
                    maximum: 4.0
                    minimum: 0.0
                    type: integer
                required:
                - dataChunks
                - minCopies
                - parityChunks
                type: object
                x-kubernetes-validations:
                - fieldPath: .minCopies
                  message: is at most parityChunks + 1
                  rule: self.minCopies <= self.parityChunks + 1
              volumeDefaults:
                description: What its volumes get where their class says nothing.
                properties:
                  enableClientCompression:
                    description: On the worker that mounts the volume.
                    type: boolean
                  enableClientDeduplication:
                    description: On the worker that mounts the volume.
                    type: boolean
                  enableCompression:
                    type: boolean
                  enableDHCHAP:
                    description: Hosts prove who they are when they connect.
                    type: boolean
                  enableEncryption:
                    description: It holds for every volume of the pool, whatever its class says.
                    type: boolean
                  enableReplication:
                    type: boolean
                  fabric:
                    description: tcp, the only one.
                    type: string
                  filesystem:
                    default: xfs
                    enum:
                    - xfs
                    - ext4
                    type: string
                  iops:
                    description: 0 is unlimited.
                    format: int64
                    minimum: 0.0
                    type: integer
                  maxNamespacesPerSubsystem:
                    format: int32
                    minimum: 1.0
                    type: integer
                  priorityClass:
                    description: low, normal or high.
                    type: string
                  throughput:
                    description: In MiB a second. 0 is unlimited.
                    properties:
                      read:
                        format: int64
                        minimum: 0.0
                        type: integer
                      readWrite:
                        format: int64
                        minimum: 0.0
                        type: integer
                      write:
                        format: int64
                        minimum: 0.0
                        type: integer
                    type: object
                  tune2fsReservedBlocks:
                    description: The percentage of an ext4 filesystem that is kept for root.
                    type: string
                type: object
            required:
            - clusterRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: cannot be changed
              rule: "(has(oldSelf.clusterRef)) ? (has(self.clusterRef)) && self.clusterRef == oldSelf.clusterRef : !(has(self.clusterRef))"
            - fieldPath: .redundancy
              message: cannot be changed
              rule: "(has(oldSelf.redundancy)) ? (has(self.redundancy)) && self.redundancy == oldSelf.redundancy : !(has(self.redundancy))"
            - fieldPath: .volumeDefaults
              message: cannot be changed once it is set
              rule: "!(has(oldSelf.volumeDefaults)) || (has(self.volumeDefaults)) && self.volumeDefaults == oldSelf.volumeDefaults"
            - fieldPath: .allowedNodes
              message: requires volumeDefaults.enableDHCHAP
              rule: >-
                self.?allowedNodes.orValue([]).size() == 0 ||
                self.?volumeDefaults.?enableDHCHAP.orValue(false)
          status:
            properties:
              activeOpsRef:
                description: The operation that has the lock on it.
                type: string
              allowedNodes:
                description: Those of the allowed workers that exist.
                items:
                  type: string
                type: array
              defaultStorageClassName:
                description: >-
                  The class that the operator made for a cluster's first pool. It is not made
                  again.
                type: string
              limits:
                description: The limits that are in force.
                properties:
                  host:
                    type: string
                  iops:
                    format: int64
                    minimum: 0.0
                    type: integer
                  throughput:
                    description: In MiB a second. 0 is unlimited.
                    properties:
                      read:
                        format: int64
                        minimum: 0.0
                        type: integer
                      readWrite:
                        format: int64
                        minimum: 0.0
                        type: integer
                      write:
                        format: int64
                        minimum: 0.0
                        type: integer
                    type: object
                type: object
              message:
                description: Why it is in this phase, or what it waits for.
                type: string
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Ready
                - Deleting
                type: string
              status:
                description: active, while the control plane has it.
                type: string
              storageClassNames:
                description: The classes whose labels assign them to it.
                items:
                  type: string
                type: array
              uuid:
                description: Its id in the control plane.
                type: string
            type: object
        required:
        - spec
        title: StoragePool
        type: object
        x-kubernetes-validations:
        - message: the name has at most 63 characters
          rule: self.metadata.name.size() <= 63
    served: true
    storage: true
    subresources:
      status: {}
