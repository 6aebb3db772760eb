# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: replicationpolicies.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: ReplicationPolicy
    plural: replicationpolicies
    shortNames:
    - replpolicy
    singular: replicationpolicy
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.pairRef
      name: Pair
      type: string
    - jsonPath: .spec.interval
      name: Interval
      type: string
    - jsonPath: .status.ready
      name: Ready
      type: boolean
    - jsonPath: .status.slotCount
      name: Slots
      type: integer
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: How often the claims that name it are replicated, and through which pair.
        properties:
          spec:
            properties:
              interval:
                default: 5m
                description: From the start of one round to the start of the next. At least 1s.
                maxLength: 32
                pattern: ^([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h))+$
                type: string
              mode:
                default: failover
                description: "A note: every action works with either."
                enum:
                - failover
                - migration
                type: string
              pairRef:
                maxLength: 253
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              snapshotRetention:
                default: 3
                description: How many rounds the replica keeps as snapshots.
                format: int32
                maximum: 32.0
                minimum: 2.0
                type: integer
            required:
            - pairRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .pairRef
              message: cannot be changed
              rule: "(has(oldSelf.pairRef)) ? (has(self.pairRef)) && self.pairRef == oldSelf.pairRef : !(has(self.pairRef))"
          status:
            properties:
              activeOpsRef:
                description: The ReplicationOps that is acting on any of its volumes.
                type: string
              backendPolicyID:
                type: string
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
              ready:
                type: boolean
              slotCount:
                format: int64
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: ReplicationPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
