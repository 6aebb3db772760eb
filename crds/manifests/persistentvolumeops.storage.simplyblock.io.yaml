# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: persistentvolumeops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: PersistentVolumeOps
    plural: persistentvolumeops
    shortNames:
    - pvops
    singular: persistentvolumeops
    categories:
    - varve
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.persistentVolumeName
      name: Volume
      type: string
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.step.state
      name: Step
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
        description: Has another storage node serve a PersistentVolume. No data is copied.
        properties:
          spec:
            properties:
              abort:
                default: false
                description: Calls it off, in a step that can be undone. No other field can be changed.
                type: boolean
              action:
                enum:
                - Migrate
                type: string
              creatorRef:
                description: What has raised it. It is aborted and deleted once that is gone.
                properties:
                  kind:
                    enum:
                    - StorageNodeOps
                    - StoragePoolOps
                    - StorageCluster
                    type: string
                  name:
                    maxLength: 253
                    minLength: 1
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                  namespace:
                    maxLength: 63
                    minLength: 1
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                  uid:
                    maxLength: 64
                    type: string
                required:
                - kind
                - name
                - namespace
                - uid
                type: object
              migrate:
                properties:
                  targetNodeRef:
                    properties:
                      name:
                        description: A StorageNode of the volume's cluster.
                        maxLength: 128
                        minLength: 1
                        pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                        type: string
                      namespace:
                        description: The operator's.
                        maxLength: 63
                        minLength: 1
                        pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    - namespace
                    type: object
                required:
                - targetNodeRef
                type: object
              persistentVolumeName:
                description: The PersistentVolume, and not its claim.
                maxLength: 253
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
            required:
            - action
            - migrate
            - persistentVolumeName
            type: object
            x-kubernetes-validations:
            - fieldPath: .persistentVolumeName
              message: cannot be changed
              rule: "(has(oldSelf.persistentVolumeName)) ? (has(self.persistentVolumeName)) && self.persistentVolumeName == oldSelf.persistentVolumeName : !(has(self.persistentVolumeName))"
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
            - fieldPath: .migrate
              message: cannot be changed
              rule: "(has(oldSelf.migrate)) ? (has(self.migrate)) && self.migrate == oldSelf.migrate : !(has(self.migrate))"
            - fieldPath: .creatorRef
              message: cannot be changed
              rule: "(has(oldSelf.creatorRef)) ? (has(self.creatorRef)) && self.creatorRef == oldSelf.creatorRef : !(has(self.creatorRef))"
          status:
            properties:
              completedAt:
                format: date-time
                type: string
              deferredSince:
                description: When it first had to wait for another operation.
                format: date-time
                type: string
              memo:
                additionalProperties:
                  type: string
                description: What one step notes for later ones. It is no part of the API.
                type: object
              message:
                description: What it waits for, or why it ended as it did.
                type: string
              migration:
                properties:
                  clusterUUID:
                    type: string
                  connections:
                    description: The path through the new node. The node plugin connects it.
                    items:
                      properties:
                        address:
                          type: string
                        nqn:
                          type: string
                        port:
                          format: int32
                          minimum: 0.0
                          type: integer
                        transport:
                          type: string
                      required:
                      - address
                      - nqn
                      - port
                      - transport
                      type: object
                    type: array
                  continuedAt:
                    description: When the move was asked for.
                    format: date-time
                    type: string
                  memberCount:
                    description: "1: a volume moves by itself, even if it shares a subsystem."
                    format: int32
                    minimum: 0.0
                    type: integer
                  migrationUUID:
                    description: The id of the control plane's task.
                    type: string
                  poolUUID:
                    type: string
                  sourceNodeUUID:
                    type: string
                  subsystemNQN:
                    type: string
                  targetNodeUUID:
                    type: string
                  volumeUUID:
                    type: string
                required:
                - clusterUUID
                - memberCount
                - poolUUID
                - subsystemNQN
                - targetNodeUUID
                - volumeUUID
                type: object
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
                - Aborted
                type: string
              startedAt:
                description: When it got its turn.
                format: date-time
                type: string
              step:
                description: >-
                  It is stored before the step does anything. Once the operation has ended, it is
                  the last one.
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
        title: PersistentVolumeOps
        type: object
        x-kubernetes-validations:
        - message: "an operation that has ended cannot be changed: create another"
          rule: >-
            oldSelf.?status.?phase.orValue('Pending') in ['Pending', 'Running'] ||
            self.spec.abort == oldSelf.spec.abort
    served: true
    storage: true
    subresources:
      status: {}
