# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: replicationops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: ReplicationOps
    plural: replicationops
    shortNames:
    - replops
    singular: replicationops
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .spec.scope
      name: Scope
      type: string
    - jsonPath: .spec.ref
      name: Ref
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
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Makes the other copy of replicated volumes the one that takes hosts.
        properties:
          spec:
            properties:
              action:
                description: >-
                  A failover loses the writes since the last round. The others lose none, and
                  wait for the volumes to be detached.
                enum:
                - failover
                - failback
                - migration
                type: string
              deleteSource:
                description: After a migration or a failback, deletes the copy that was left.
                type: boolean
              ref:
                description: >-
                  A ReplicationPair, a ReplicationPolicy or a ReplicationSlot. A slot may be
                  given as NAMESPACE/NAME.
                maxLength: 317
                minLength: 1
                type: string
              scope:
                enum:
                - target
                - policy
                - volume
                type: string
              sourceClusterID:
                description: For a failback. It can only be the id of the cluster that the volumes came from.
                maxLength: 63
                type: string
            required:
            - action
            - ref
            - scope
            type: object
            x-kubernetes-validations:
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
            - fieldPath: .scope
              message: cannot be changed
              rule: "(has(oldSelf.scope)) ? (has(self.scope)) && self.scope == oldSelf.scope : !(has(self.scope))"
            - fieldPath: .ref
              message: cannot be changed
              rule: "(has(oldSelf.ref)) ? (has(self.ref)) && self.ref == oldSelf.ref : !(has(self.ref))"
            - fieldPath: .sourceClusterID
              message: cannot be changed
              rule: "(has(oldSelf.sourceClusterID)) ? (has(self.sourceClusterID)) && self.sourceClusterID == oldSelf.sourceClusterID : !(has(self.sourceClusterID))"
            - fieldPath: .deleteSource
              message: cannot be changed
              rule: "(has(oldSelf.deleteSource)) ? (has(self.deleteSource)) && self.deleteSource == oldSelf.deleteSource : !(has(self.deleteSource))"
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
              results:
                items:
                  properties:
                    detail:
                      type: string
                    slotRef:
                      description: The volume's ReplicationSlot or, if it has none, its name.
                      type: string
                    status:
                      enum:
                      - succeeded
                      - skipped
                      - failed
                      type: string
                    targetLvolID:
                      type: string
                  required:
                  - slotRef
                  - status
                  type: object
                type: array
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
              subphase:
                description: The step that it is in.
                type: string
            type: object
        required:
        - spec
        title: ReplicationOps
        type: object
    served: true
    storage: true
    subresources:
      status: {}
