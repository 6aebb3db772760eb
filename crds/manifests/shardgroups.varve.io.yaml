# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: shardgroups.varve.io
spec:
  group: varve.io
  names:
    kind: ShardGroup
    plural: shardgroups
    shortNames:
    - sg
    singular: shardgroup
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.processState
      name: Process
      type: string
    - jsonPath: .spec.dataChunks
      name: Data
      type: integer
    - jsonPath: .spec.parityChunks
      name: Parity
      type: integer
    - jsonPath: .status.failedCount
      name: Failed
      type: integer
    - jsonPath: .spec.nodeID
      name: Node
      type: string
    - jsonPath: .status.storageIP
      name: Address
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          How one volume is coded and served. The operator keeps it as the control plane
          reports it.
        properties:
          spec:
            properties:
              dataChunks:
                description: k.
                format: int32
                minimum: 0.0
                type: integer
              nodeID:
                description: The StorageNode that is its head.
                type: string
              parityChunks:
                description: m.
                format: int32
                minimum: 0.0
                type: integer
              stripSizeKB:
                format: int64
                maximum: 1024.0
                minimum: 4.0
                type: integer
              volumeName:
                description: For a claim's volume, the name of its PersistentVolume.
                type: string
            required:
            - dataChunks
            - nodeID
            - parityChunks
            - stripSizeKB
            - volumeName
            type: object
            x-kubernetes-validations:
            - fieldPath: .volumeName
              message: cannot be changed
              rule: "(has(oldSelf.volumeName)) ? (has(self.volumeName)) && self.volumeName == oldSelf.volumeName : !(has(self.volumeName))"
            - fieldPath: .stripSizeKB
              message: cannot be changed
              rule: "(has(oldSelf.stripSizeKB)) ? (has(self.stripSizeKB)) && self.stripSizeKB == oldSelf.stripSizeKB : !(has(self.stripSizeKB))"
          status:
            properties:
              failedCount:
                description: How many of the m failures that it can take it has had.
                format: int32
                minimum: 0.0
                type: integer
              growInProgress:
                description: Whether its head has yet to serve it at its new size.
                type: boolean
              message:
                description: What it waits for.
                type: string
              nqn:
                type: string
              port:
                format: int32
                minimum: 0.0
                type: integer
              processState:
                description: What its head is doing, as `varve volume show` gives it.
                type: string
              rebuildInProgress:
                description: Whether it is degraded while the cluster repairs.
                type: boolean
              scrubInProgress:
                type: boolean
              sizeBytes:
                format: int64
                minimum: 0.0
                type: integer
              state:
                enum:
                - Unavailable
                - Degraded
                - Healthy
                type: string
              storageIP:
                description: Where the head serves it.
                type: string
            required:
            - failedCount
            - growInProgress
            - nqn
            - port
            - processState
            - rebuildInProgress
            - scrubInProgress
            - sizeBytes
            - state
            - storageIP
            type: object
        required:
        - spec
        title: ShardGroup
        type: object
    served: true
    storage: true
    subresources:
      status: {}
