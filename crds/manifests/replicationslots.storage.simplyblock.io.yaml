# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: replicationslots.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: ReplicationSlot
    plural: replicationslots
    shortNames:
    - replslot
    singular: replicationslot
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.pvcRef
      name: Claim
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.lastReplicatedAt
      name: Replicated
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The replication of one claim. The operator makes it, in the claim's namespace.
        properties:
          spec:
            properties:
              policyRef:
                description: A ReplicationPolicy in the operator's namespace.
                maxLength: 253
                type: string
              pvcRef:
                maxLength: 253
                type: string
              volumeID:
                description: "The volume's handle: CLUSTER:POOL:VOLUME."
                maxLength: 128
                type: string
            required:
            - policyRef
            - pvcRef
            - volumeID
            type: object
            x-kubernetes-validations:
            - fieldPath: .policyRef
              message: cannot be changed
              rule: "(has(oldSelf.policyRef)) ? (has(self.policyRef)) && self.policyRef == oldSelf.policyRef : !(has(self.policyRef))"
            - fieldPath: .pvcRef
              message: cannot be changed
              rule: "(has(oldSelf.pvcRef)) ? (has(self.pvcRef)) && self.pvcRef == oldSelf.pvcRef : !(has(self.pvcRef))"
            - fieldPath: .volumeID
              message: cannot be changed
              rule: "(has(oldSelf.volumeID)) ? (has(self.volumeID)) && self.volumeID == oldSelf.volumeID : !(has(self.volumeID))"
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              direction:
                description: Whether the cluster in the handle sends or receives.
                enum:
                - source
                - target
                type: string
              lastReplicatedAt:
                description: The moment that the last complete round shows.
                format: date-time
                type: string
              message:
                type: string
              sourceLvolID:
                type: string
              state:
                enum:
                - attaching
                - replicating
                - cutover_pending
                - cutover_done
                - failed_over
                - detaching
                - error
                type: string
              targetLvolID:
                type: string
              targetNQN:
                description: Set once the target takes hosts, if this control plane has it.
                type: string
            type: object
        required:
        - spec
        title: ReplicationSlot
        type: object
    served: true
    storage: true
    subresources:
      status: {}
