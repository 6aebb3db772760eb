# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: replicationpairs.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: ReplicationPair
    plural: replicationpairs
    shortNames:
    - replpair
    singular: replicationpair
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.sourceCluster
      name: Source
      type: string
    - jsonPath: .spec.targetCluster
      name: Target
      type: string
    - jsonPath: .status.ready
      name: Ready
      type: boolean
    - jsonPath: .status.message
      name: Message
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Two clusters between which volumes may be replicated.
        properties:
          spec:
            properties:
              sourceCluster:
                description: The StorageCluster here.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              targetCluster:
                description: >-
                  The other cluster's name or id. One of another control plane is reached through
                  the Secret NAME-partner.
                maxLength: 128
                minLength: 1
                type: string
            required:
            - sourceCluster
            - targetCluster
            type: object
            x-kubernetes-validations:
            - fieldPath: .sourceCluster
              message: cannot be changed
              rule: "(has(oldSelf.sourceCluster)) ? (has(self.sourceCluster)) && self.sourceCluster == oldSelf.sourceCluster : !(has(self.sourceCluster))"
            - fieldPath: .targetCluster
              message: cannot be changed
              rule: "(has(oldSelf.targetCluster)) ? (has(self.targetCluster)) && self.targetCluster == oldSelf.targetCluster : !(has(self.targetCluster))"
          status:
            properties:
              activeOpsRef:
                description: The ReplicationOps with the scope `target` that is running.
                type: string
              backendTargetID:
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
              message:
                type: string
              ready:
                description: The other cluster has answered, and has a pair for this one.
                type: boolean
            type: object
        required:
        - spec
        title: ReplicationPair
        type: object
    served: true
    storage: true
    subresources:
      status: {}
