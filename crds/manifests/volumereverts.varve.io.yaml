# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumereverts.varve.io
spec:
  group: varve.io
  names:
    kind: VolumeRevert
    plural: volumereverts
    singular: volumerevert
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.persistentVolumeClaimName
      name: Claim
      type: string
    - jsonPath: .spec.volumeSnapshotName
      name: Snapshot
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
        description: >-
          Takes a claim that no pod uses back to one of its snapshots. It is tried once,
          when it is created.
        properties:
          spec:
            properties:
              persistentVolumeClaimName:
                description: All that was written to it after the snapshot is lost.
                maxLength: 253
                pattern: ^[a-z0-9][a-z0-9.-]*$
                type: string
              volumeSnapshotName:
                maxLength: 253
                pattern: ^[a-z0-9][a-z0-9.-]*$
                type: string
            required:
            - persistentVolumeClaimName
            - volumeSnapshotName
            type: object
            x-kubernetes-validations:
            - message: the spec cannot be changed
              rule: self == oldSelf
          status:
            properties:
              message:
                type: string
              phase:
                description: >-
                  Failed means that nothing changed. After Unknown the volume may yet be
                  reverted, but not once it is attached.
                enum:
                - Running
                - Succeeded
                - Failed
                - Unknown
                type: string
            required:
            - phase
            type: object
        required:
        - spec
        title: VolumeRevert
        type: object
    served: true
    storage: true
    subresources:
      status: {}
