# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagepoolops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StoragePoolOps
    plural: storagepoolops
    shortNames:
    - spops
    singular: storagepoolops
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.poolRef
      name: Pool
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
        description: Moves the volumes of a StoragePool to the workers that it allows.
        properties:
          spec:
            properties:
              abort:
                default: false
                description: Calls it off, in a step that can be undone. No other field can be changed.
                type: boolean
              action:
                enum:
                - Rebalance
                type: string
              poolRef:
                description: The StoragePool, in the same namespace.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
            required:
            - action
            - poolRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .poolRef
              message: cannot be changed
              rule: "(has(oldSelf.poolRef)) ? (has(self.poolRef)) && self.poolRef == oldSelf.poolRef : !(has(self.poolRef))"
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
          status:
            properties:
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
        title: StoragePoolOps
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
