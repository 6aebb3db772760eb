# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagebackupops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageBackupOps
    plural: storagebackupops
    shortNames:
    - sbops
    singular: storagebackupops
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.restore.claimName
      name: Claim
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
        description: Makes a new claim in its namespace from a backup. The claim outlives it.
        properties:
          spec:
            properties:
              abort:
                default: false
                description: Calls it off, before it has made a volume. No other field can be changed.
                type: boolean
              action:
                enum:
                - Restore
                type: string
              backupRef:
                description: >-
                  A StorageBackup in the operator's namespace. From any other, it has to be of a
                  claim of that namespace.
                maxLength: 253
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              clusterRef:
                description: A StorageCluster in the operator's namespace.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              restore:
                properties:
                  claimAnnotations:
                    additionalProperties:
                      type: string
                    type: object
                  claimLabels:
                    additionalProperties:
                      type: string
                    type: object
                  claimName:
                    description: There may be none of that name yet.
                    maxLength: 253
                    minLength: 1
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                  targetPool:
                    description: A StoragePool of the cluster.
                    maxLength: 253
                    minLength: 1
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                required:
                - claimName
                - targetPool
                type: object
            required:
            - action
            - backupRef
            - clusterRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: cannot be changed
              rule: "(has(oldSelf.clusterRef)) ? (has(self.clusterRef)) && self.clusterRef == oldSelf.clusterRef : !(has(self.clusterRef))"
            - fieldPath: .backupRef
              message: cannot be changed
              rule: "(has(oldSelf.backupRef)) ? (has(self.backupRef)) && self.backupRef == oldSelf.backupRef : !(has(self.backupRef))"
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
            - fieldPath: .restore
              message: cannot be changed
              rule: "(has(oldSelf.restore)) ? (has(self.restore)) && self.restore == oldSelf.restore : !(has(self.restore))"
            - fieldPath: .restore
              message: is required
              rule: has(self.restore)
          status:
            properties:
              backupID:
                type: string
              claimName:
                type: string
              clusterID:
                type: string
              completedAt:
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
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              persistentVolumeName:
                type: string
              phase:
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
                - Aborted
                type: string
              poolUUID:
                type: string
              restoredLvolID:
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
        title: StorageBackupOps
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
