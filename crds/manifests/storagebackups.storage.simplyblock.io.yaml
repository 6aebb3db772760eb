# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagebackups.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageBackup
    plural: storagebackups
    shortNames:
    - sb
    singular: storagebackup
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.source.claimNamespace
      name: Namespace
      type: string
    - jsonPath: .status.source.claimName
      name: Claim
      type: string
    - jsonPath: .status.backup.startedAt
      name: Taken
      type: date
    - jsonPath: .status.backup.size
      name: Size
      type: integer
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha2
    schema:
      openAPIV3Schema:
        description: >-
          One backup in a cluster's store. The operator makes these, and deleting one
          deletes no data.
        properties:
          spec:
            properties:
              backupID:
                maxLength: 63
                type: string
              clusterRef:
                description: The StorageCluster in whose store it was found.
                maxLength: 63
                type: string
            required:
            - backupID
            - clusterRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: cannot be changed
              rule: "(has(oldSelf.clusterRef)) ? (has(self.clusterRef)) && self.clusterRef == oldSelf.clusterRef : !(has(self.clusterRef))"
            - fieldPath: .backupID
              message: cannot be changed
              rule: "(has(oldSelf.backupID)) ? (has(self.backupID)) && self.backupID == oldSelf.backupID : !(has(self.backupID))"
          status:
            properties:
              activeOpsRef:
                description: A StorageBackupOps that is restoring it.
                type: string
              apiStatus:
                description: As `varve backup list` gives it.
                type: string
              backup:
                properties:
                  backupID:
                    type: string
                  completedAt:
                    format: date-time
                    type: string
                  previousBackupID:
                    description: The one that it is the difference from, which may be deleted.
                    type: string
                  size:
                    description: The bytes that it added to the store.
                    format: int64
                    minimum: 0.0
                    type: integer
                  startedAt:
                    description: The moment that it shows.
                    format: date-time
                    type: string
                required:
                - backupID
                - size
                type: object
              clusterID:
                type: string
              message:
                type: string
              observedGeneration:
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Creating
                - Available
                - Failed
                type: string
              source:
                description: The volume, as it was.
                properties:
                  claimName:
                    type: string
                  claimNamespace:
                    type: string
                  clusterUUID:
                    type: string
                  fsType:
                    type: string
                  lvolID:
                    type: string
                  lvolName:
                    type: string
                  nodeID:
                    type: string
                  persistentVolumeName:
                    type: string
                  poolName:
                    type: string
                  poolUUID:
                    type: string
                  snapshotID:
                    type: string
                  snapshotName:
                    type: string
                required:
                - clusterUUID
                - lvolID
                - lvolName
                - nodeID
                - poolName
                - poolUUID
                - snapshotID
                - snapshotName
                type: object
            type: object
        required:
        - spec
        title: StorageBackup
        type: object
    served: true
    storage: true
    subresources:
      status: {}
