# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumegroupsnapshotops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: VolumeGroupSnapshotOps
    plural: volumegroupsnapshotops
    shortNames:
    - vgsops
    singular: volumegroupsnapshotops
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.volumeGroupSnapshotRef
      name: Group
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
        description: Makes a new claim from each member of a VolumeGroupSnapshot.
        properties:
          spec:
            properties:
              action:
                enum:
                - Restore
                type: string
              restore:
                properties:
                  consistencyGroup:
                    description: Their label storage.simplyblock.io/consistency-group.
                    maxLength: 63
                    pattern: ^([a-zA-Z0-9]([-_.a-zA-Z0-9]*[a-zA-Z0-9])?)?$
                    type: string
                  enablePartialRestore:
                    description: Restores the members that are left, if some have been deleted.
                    type: boolean
                  namePrefix:
                    description: Each claim is named PREFIX-SOURCE. Unset, it is the operation's name.
                    maxLength: 200
                    pattern: ^([a-z0-9][a-z0-9.-]*)?$
                    type: string
                  storageClassName:
                    description: Unset, each has the class of its source claim, which then has to exist.
                    maxLength: 253
                    type: string
                type: object
              volumeGroupSnapshotRef:
                description: The VolumeGroupSnapshot, in the same namespace.
                maxLength: 253
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
            required:
            - action
            - volumeGroupSnapshotRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .volumeGroupSnapshotRef
              message: cannot be changed
              rule: "(has(oldSelf.volumeGroupSnapshotRef)) ? (has(self.volumeGroupSnapshotRef)) && self.volumeGroupSnapshotRef == oldSelf.volumeGroupSnapshotRef : !(has(self.volumeGroupSnapshotRef))"
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
            - fieldPath: .restore
              message: cannot be changed
              rule: "(has(oldSelf.restore)) ? (has(self.restore)) && self.restore == oldSelf.restore : !(has(self.restore))"
          status:
            properties:
              completedAt:
                format: date-time
                type: string
              members:
                items:
                  properties:
                    bound:
                      type: boolean
                    persistentVolumeClaimName:
                      type: string
                    volumeSnapshotName:
                      type: string
                  required:
                  - bound
                  - persistentVolumeClaimName
                  - volumeSnapshotName
                  type: object
                type: array
              membersBound:
                format: int64
                minimum: 0.0
                type: integer
              membersExpected:
                description: How many members the group was taken with.
                format: int64
                minimum: 0.0
                type: integer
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
        title: VolumeGroupSnapshotOps
        type: object
    served: true
    storage: true
    subresources:
      status: {}
