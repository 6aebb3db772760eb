# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticstorageclasses.storage.deckhouse.io
spec:
  group: storage.deckhouse.io
  names:
    kind: ElasticStorageClass
    plural: elasticstorageclasses
    shortNames:
    - esc
    singular: elasticstorageclass
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterRef
      name: Cluster
      type: string
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.replication
      name: Replication
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A pool of an ElasticCluster, and a StorageClass of the same name for it.
        properties:
          spec:
            properties:
              clusterRef:
                description: The ElasticCluster, in the same namespace.
                maxLength: 30
                minLength: 1
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
              replication:
                default: ConsistencyAndAvailability
                description: Three copies, two, four, or two data and two parity strips.
                enum:
                - ConsistencyAndAvailability
                - AvailabilityWithoutConsistency
                - HighRedundancy
                - ErasureCodedCompact
                type: string
              type:
                description: RBD gives block volumes, and CephFS shared filesystems.
                enum:
                - RBD
                - CephFS
                type: string
            required:
            - clusterRef
            - type
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: cannot be changed
              rule: "(has(oldSelf.clusterRef)) ? (has(self.clusterRef)) && self.clusterRef == oldSelf.clusterRef : !(has(self.clusterRef))"
            - fieldPath: .replication
              message: cannot be changed
              rule: "(has(oldSelf.replication)) ? (has(self.replication)) && self.replication == oldSelf.replication : !(has(self.replication))"
            - fieldPath: .type
              message: cannot be changed
              rule: "(has(oldSelf.type)) ? (has(self.type)) && self.type == oldSelf.type : !(has(self.type))"
          status:
            properties:
              conditions:
                description: PoolReady, CsiStorageClassReady and Ready.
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
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - InProgress
                - Ready
                - Error
                type: string
            type: object
        required:
        - spec
        title: ElasticStorageClass
        type: object
        x-kubernetes-validations:
        - message: the name has at most 55 characters
          rule: self.metadata.name.size() <= 55
    served: true
    storage: true
    subresources:
      status: {}
