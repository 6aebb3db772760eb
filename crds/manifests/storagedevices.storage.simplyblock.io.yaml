# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagedevices.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageDevice
    plural: storagedevices
    shortNames:
    - sd
    singular: storagedevice
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.nodeRef
      name: Node
      type: string
    - jsonPath: .status.path
      name: Path
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.capacity.totalBytes
      name: Bytes
      type: integer
    - jsonPath: .spec.deviceID
      name: Id
      priority: 1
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
        description: >-
          A device of a storage node. The operator keeps it as the control plane reports
          it.
        properties:
          spec:
            properties:
              deviceID:
                description: The id that is written on it.
                type: string
              nodeRef:
                description: The StorageNode that has it.
                type: string
            required:
            - deviceID
            - nodeRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .nodeRef
              message: cannot be changed
              rule: "(has(oldSelf.nodeRef)) ? (has(self.nodeRef)) && self.nodeRef == oldSelf.nodeRef : !(has(self.nodeRef))"
            - fieldPath: .deviceID
              message: cannot be changed
              rule: "(has(oldSelf.deviceID)) ? (has(self.deviceID)) && self.deviceID == oldSelf.deviceID : !(has(self.deviceID))"
          status:
            properties:
              activeOpsRef:
                description: The operation that has the lock on it.
                type: string
              capacity:
                properties:
                  totalBytes:
                    format: int64
                    minimum: 0.0
                    type: integer
                type: object
              clusterID:
                type: string
              deviceStatus:
                description: Its state, as `varve device list` gives it.
                type: string
              hardware:
                description: Unset.
                properties:
                  model:
                    type: string
                  nvmeController:
                    type: string
                  pciAddress:
                    type: string
                  serialNumber:
                    type: string
                type: object
              message:
                description: Why it is in this phase, or what it waits for.
                type: string
              nodeID:
                type: string
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              path:
                description: Where its node last found it.
                type: string
              phase:
                enum:
                - Unknown
                - Online
                - Degraded
                - Removed
                - Failed
                - Migrated
                type: string
              role:
                enum:
                - Storage
                - Journal
                type: string
            type: object
        required:
        - spec
        title: StorageDevice
        type: object
    served: true
    storage: true
    subresources:
      status: {}
