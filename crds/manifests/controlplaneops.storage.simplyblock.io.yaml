# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: controlplaneops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: ControlPlaneOps
    plural: controlplaneops
    shortNames:
    - cpops
    singular: controlplaneops
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.controlPlaneRef
      name: Plane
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
        description: One action on a control plane that the operator has installed.
        properties:
          spec:
            properties:
              abort:
                default: false
                description: Calls it off, in a step that can be undone. No other field can be changed.
                type: boolean
              action:
                enum:
                - Restart
                - Upgrade
                - Backup
                type: string
              backup:
                properties:
                  backupName:
                    description: >-
                      One of that name is replaced. Unset, it is the name in the URL, or else the
                      operation's.
                    maxLength: 253
                    type: string
                  blobStore:
                    description: >-
                      blobstore://HOST[:PORT]/?bucket=BUCKET, or empty for each cluster's own backup
                      store.
                    maxLength: 1024
                    type: string
                required:
                - blobStore
                type: object
              controlPlaneRef:
                description: The ControlPlane, in the same namespace.
                maxLength: 253
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              restart:
                properties:
                  components:
                    description: Names from the ControlPlane's status.components. Without any, all restart.
                    items:
                      maxLength: 63
                      type: string
                    maxItems: 16
                    type: array
                type: object
              upgrade:
                properties:
                  image:
                    description: >-
                      It becomes the ControlPlane's, and so that of the storage nodes whose cluster
                      names none.
                    maxLength: 1024
                    minLength: 1
                    pattern: ^\S+$
                    type: string
                required:
                - image
                type: object
            required:
            - action
            - controlPlaneRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .controlPlaneRef
              message: cannot be changed
              rule: "(has(oldSelf.controlPlaneRef)) ? (has(self.controlPlaneRef)) && self.controlPlaneRef == oldSelf.controlPlaneRef : !(has(self.controlPlaneRef))"
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
            - fieldPath: .upgrade
              message: cannot be changed
              rule: "(has(oldSelf.upgrade)) ? (has(self.upgrade)) && self.upgrade == oldSelf.upgrade : !(has(self.upgrade))"
            - fieldPath: .restart
              message: cannot be changed
              rule: "(has(oldSelf.restart)) ? (has(self.restart)) && self.restart == oldSelf.restart : !(has(self.restart))"
            - fieldPath: .backup
              message: cannot be changed
              rule: "(has(oldSelf.backup)) ? (has(self.backup)) && self.backup == oldSelf.backup : !(has(self.backup))"
            - fieldPath: .upgrade
              message: is required
              rule: self.action != 'Upgrade' || has(self.upgrade)
          status:
            properties:
              backupRef:
                description: The name that `varve recover --from-backup` takes.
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
        title: ControlPlaneOps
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
