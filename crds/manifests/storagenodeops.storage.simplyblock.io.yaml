# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagenodeops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageNodeOps
    plural: storagenodeops
    shortNames:
    - snops
    singular: storagenodeops
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.nodeRef
      name: Node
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
        description: One action on a StorageNode.
        properties:
          spec:
            properties:
              abort:
                default: false
                description: Calls it off, in a step that can be undone. No other field can be changed.
                type: boolean
              action:
                enum:
                - Shutdown
                - Restart
                - Suspend
                - Resume
                - Remove
                - Migrate
                - HostMaintenance
                type: string
              force:
                description: Stops the node even if volumes then have to wait for it.
                type: boolean
              migrate:
                properties:
                  newSsdPcie:
                    description: The PCI addresses of blank drives there that it is to take too.
                    items:
                      maxLength: 32
                      pattern: ^[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]$
                      type: string
                    maxItems: 64
                    type: array
                  targetWorkerNode:
                    description: The worker that the node's drives are moved to.
                    maxLength: 253
                    minLength: 1
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                required:
                - targetWorkerNode
                type: object
              nodeRef:
                description: The StorageNode, in the same namespace.
                maxLength: 128
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              reattachVolume:
                description: "Has no meaning: hosts reconnect by themselves."
                type: boolean
              remove:
                properties:
                  systemVolumeFilterRegex:
                    description: "Has no meaning: Varve makes no volumes for itself, and a removal deletes none."
                    maxLength: 1024
                    type: string
                type: object
            required:
            - action
            - nodeRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .nodeRef
              message: cannot be changed
              rule: "(has(oldSelf.nodeRef)) ? (has(self.nodeRef)) && self.nodeRef == oldSelf.nodeRef : !(has(self.nodeRef))"
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
            - fieldPath: .force
              message: cannot be changed
              rule: "(has(oldSelf.force)) ? (has(self.force)) && self.force == oldSelf.force : !(has(self.force))"
            - fieldPath: .reattachVolume
              message: cannot be changed
              rule: "(has(oldSelf.reattachVolume)) ? (has(self.reattachVolume)) && self.reattachVolume == oldSelf.reattachVolume : !(has(self.reattachVolume))"
            - fieldPath: .migrate
              message: cannot be changed
              rule: "(has(oldSelf.migrate)) ? (has(self.migrate)) && self.migrate == oldSelf.migrate : !(has(self.migrate))"
            - fieldPath: .remove
              message: cannot be changed
              rule: "(has(oldSelf.remove)) ? (has(self.remove)) && self.remove == oldSelf.remove : !(has(self.remove))"
            - fieldPath: .migrate
              message: is required
              rule: self.action != 'Migrate' || has(self.migrate)
          status:
            properties:
              completedAt:
                format: date-time
                type: string
              drain:
                properties:
                  volumesMigrated:
                    format: int64
                    minimum: 0.0
                    type: integer
                  volumesTotal:
                    description: The PersistentVolumes that the node served when its removal began.
                    format: int64
                    minimum: 0.0
                    type: integer
                required:
                - volumesMigrated
                - volumesTotal
                type: object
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
              removal:
                properties:
                  devices:
                    additionalProperties:
                      type: string
                    description: The state of each StorageDevice.
                    type: object
                  lastPrepareTime:
                    description: Unset likewise.
                    format: date-time
                    type: string
                  lastProgressTime:
                    description: When either of those last changed.
                    format: date-time
                    type: string
                  nodeStatus:
                    description: migrating_devices, in_removal or removed.
                    type: string
                  prepareAttempts:
                    description: "Unset: a drain goes on where it was, and is never started over."
                    format: int32
                    minimum: 0.0
                    type: integer
                type: object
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
        title: StorageNodeOps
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
