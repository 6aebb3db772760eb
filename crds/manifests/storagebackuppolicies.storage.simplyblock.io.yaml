# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagebackuppolicies.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageBackupPolicy
    plural: storagebackuppolicies
    shortNames:
    - sbp
    singular: storagebackuppolicy
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.schedule
      name: Schedule
      type: string
    - jsonPath: .status.lastBackupAt
      name: Last
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha2
    schema:
      openAPIV3Schema:
        description: Has the control plane back up claims of its namespace, and prune their backups.
        properties:
          spec:
            properties:
              claimSelector:
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          type: string
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              clusterRef:
                description: >-
                  A StorageCluster in the operator's namespace. Claims in other clusters are left
                  out.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              maxAge:
                description: How long to keep one. A claim's newest is always kept.
                maxLength: 16
                pattern: ^[1-9]\d*[mhdw]$
                type: string
              maxVersions:
                description: The most to keep of one claim. 0 is no limit.
                format: int32
                maximum: 1000000.0
                minimum: 0.0
                type: integer
              schedule:
                description: "Intervals, ascending, each with the number of backups to keep at it: `15m,4 60m,11 24h,7`."
                maxLength: 256
                pattern: ^(\d+[mhdw],\d+)( +\d+[mhdw],\d+)*$
                type: string
            required:
            - clusterRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: cannot be changed
              rule: "(has(oldSelf.clusterRef)) ? (has(self.clusterRef)) && self.clusterRef == oldSelf.clusterRef : !(has(self.clusterRef))"
            - fieldPath: .schedule
              message: cannot be changed
              rule: "(has(oldSelf.schedule)) ? (has(self.schedule)) && self.schedule == oldSelf.schedule : !(has(self.schedule))"
            - fieldPath: .maxVersions
              message: cannot be changed
              rule: "(has(oldSelf.maxVersions)) ? (has(self.maxVersions)) && self.maxVersions == oldSelf.maxVersions : !(has(self.maxVersions))"
            - fieldPath: .maxAge
              message: cannot be changed
              rule: "(has(oldSelf.maxAge)) ? (has(self.maxAge)) && self.maxAge == oldSelf.maxAge : !(has(self.maxAge))"
          status:
            properties:
              attachedClaims:
                description: The first thousand, by name.
                items:
                  properties:
                    attachedAt:
                      format: date-time
                      type: string
                    lvolID:
                      type: string
                    name:
                      type: string
                    persistentVolumeName:
                      type: string
                  required:
                  - attachedAt
                  - lvolID
                  - name
                  - persistentVolumeName
                  type: object
                type: array
              clusterID:
                type: string
              lastBackupAt:
                format: date-time
                type: string
              message:
                type: string
              observedGeneration:
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Active
                - Failed
                type: string
              policyID:
                type: string
            type: object
        required:
        - spec
        title: StorageBackupPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
