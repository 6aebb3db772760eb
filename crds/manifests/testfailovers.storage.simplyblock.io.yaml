# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: testfailovers.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: TestFailover
    plural: testfailovers
    shortNames:
    - tfo
    singular: testfailover
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.sourceRef
      name: Source
      type: string
    - jsonPath: .spec.bubbleCluster
      name: Bubble
      type: string
    - jsonPath: .status.phase
      name: Phase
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
        description: >-
          Binds claims on another Kubernetes cluster to clones of replicas, until it is
          deleted.
        properties:
          spec:
            properties:
              bubbleCluster:
                description: The ManagedCluster that gets the new claims.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              bubbleNamespace:
                default: bubble
                description: It is made if need be, and never deleted.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              scope:
                enum:
                - Volume
                - Group
                type: string
              sourceCluster:
                description: The ManagedCluster that has the claims.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              sourceNamespace:
                description: A group needs it only if several namespaces have one of that name.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              sourceRef:
                description: >-
                  A claim, or the value of the claims' label
                  storage.simplyblock.io/consistency-group.
                maxLength: 253
                minLength: 1
                pattern: ^[a-zA-Z0-9][a-zA-Z0-9._-]*$
                type: string
              ttlSeconds:
                description: The drill is deleted this long after it began. 0 is never.
                format: int32
                maximum: 1000000000.0
                minimum: 0.0
                type: integer
            required:
            - bubbleCluster
            - scope
            - sourceCluster
            - sourceRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .scope
              message: cannot be changed
              rule: "(has(oldSelf.scope)) ? (has(self.scope)) && self.scope == oldSelf.scope : !(has(self.scope))"
            - fieldPath: .sourceCluster
              message: cannot be changed
              rule: "(has(oldSelf.sourceCluster)) ? (has(self.sourceCluster)) && self.sourceCluster == oldSelf.sourceCluster : !(has(self.sourceCluster))"
            - fieldPath: .sourceNamespace
              message: cannot be changed
              rule: "(has(oldSelf.sourceNamespace)) ? (has(self.sourceNamespace)) && self.sourceNamespace == oldSelf.sourceNamespace : !(has(self.sourceNamespace))"
            - fieldPath: .sourceRef
              message: cannot be changed
              rule: "(has(oldSelf.sourceRef)) ? (has(self.sourceRef)) && self.sourceRef == oldSelf.sourceRef : !(has(self.sourceRef))"
            - fieldPath: .bubbleCluster
              message: cannot be changed
              rule: "(has(oldSelf.bubbleCluster)) ? (has(self.bubbleCluster)) && self.bubbleCluster == oldSelf.bubbleCluster : !(has(self.bubbleCluster))"
            - fieldPath: .bubbleNamespace
              message: cannot be changed
              rule: "(has(oldSelf.bubbleNamespace)) ? (has(self.bubbleNamespace)) && self.bubbleNamespace == oldSelf.bubbleNamespace : !(has(self.bubbleNamespace))"
            - fieldPath: .sourceNamespace
              message: is required for a Volume
              rule: self.scope != 'Volume' || has(self.sourceNamespace)
            - fieldPath: .bubbleCluster
              message: has to differ from sourceCluster
              rule: self.bubbleCluster != self.sourceCluster
          status:
            properties:
              clones:
                items:
                  properties:
                    cloneHandle:
                      type: string
                    cloneID:
                      type: string
                    pvcName:
                      type: string
                    sizeBytes:
                      format: int64
                      minimum: 0.0
                      type: integer
                    snapshotID:
                      description: The round that it is a clone of.
                      type: string
                    sourceFSType:
                      type: string
                    sourceHandle:
                      type: string
                    sourceRef:
                      description: The claim that it stands for.
                      type: string
                    sourceVolumeContext:
                      additionalProperties:
                        type: string
                      type: object
                    sourceVolumeMode:
                      type: string
                  required:
                  - cloneHandle
                  - cloneID
                  - pvcName
                  - sizeBytes
                  - snapshotID
                  - sourceFSType
                  - sourceHandle
                  - sourceRef
                  - sourceVolumeMode
                  type: object
                type: array
              completedAt:
                description: When it failed.
                format: date-time
                type: string
              message:
                type: string
              observedGeneration:
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Provisioning
                - Ready
                - Failed
                - TearingDown
                type: string
              readyAt:
                format: date-time
                type: string
              report:
                properties:
                  bubbleCluster:
                    type: string
                  invariantsHeld:
                    description: "Set once it is Ready: whether the source is as it was."
                    type: boolean
                  recoveryPoint:
                    description: The id that the rounds of all members share.
                    type: string
                  recoveryPointAgeSeconds:
                    description: "How old it was when the drill began: what a failover would have lost."
                    format: int64
                    type: integer
                  recoveryPointTime:
                    format: date-time
                    type: string
                required:
                - bubbleCluster
                - recoveryPoint
                - recoveryPointAgeSeconds
                - recoveryPointTime
                type: object
              sourceFingerprint:
                description: Of the source's claims, volumes and roles, from before the drill.
                type: string
              startedAt:
                format: date-time
                type: string
              step:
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
            type: object
        required:
        - spec
        title: TestFailover
        type: object
    served: true
    storage: true
    subresources:
      status: {}
