# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: blockdevices.varve.io
spec:
  group: varve.io
  names:
    kind: BlockDevice
    plural: blockdevices
    shortNames:
    - bd
    singular: blockdevice
    categories:
    - varve
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.nodeName
      name: Worker
      type: string
    - jsonPath: .spec.path
      name: Path
      type: string
    - jsonPath: .spec.sizeBytes
      name: Bytes
      type: integer
    - jsonPath: .spec.consumable
      name: Consumable
      type: boolean
    - jsonPath: .spec.obstacle
      name: Obstacle
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A whole disk of a worker, as the worker reports it. Labels that you add stay.
        properties:
          spec:
            properties:
              attachment:
                description: >-
                  The boot and the kernel's number for the disk, which no other disk ever has,
                  whatever becomes of its name.
                type: string
              clusterID:
                description: Set if it has the label of a Varve cluster.
                type: string
              consumable:
                description: It is blank, and nothing uses it.
                type: boolean
              model:
                type: string
              nodeName:
                description: The worker.
                type: string
              obstacle:
                description: Why it is not consumable.
                type: string
              path:
                description: Its most lasting name there.
                maxLength: 255
                pattern: ^/dev/[a-zA-Z0-9._:/-]+$
                type: string
              rotational:
                type: boolean
              serial:
                type: string
              sizeBytes:
                format: int64
                minimum: 0.0
                type: integer
              type:
                enum:
                - disk
                - loop
                type: string
              wwn:
                type: string
            required:
            - attachment
            - consumable
            - nodeName
            - path
            - rotational
            - sizeBytes
            - type
            type: object
        required:
        - spec
        title: BlockDevice
        type: object
    served: true
    storage: true
