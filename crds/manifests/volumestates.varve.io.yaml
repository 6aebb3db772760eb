# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumestates.varve.io
spec:
  group: varve.io
  names:
    kind: VolumeState
    plural: volumestates
    shortNames:
    - vst
    singular: volumestate
    categories:
    - varve
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.claimRef.namespace
      name: Namespace
      type: string
    - jsonPath: .spec.claimRef.name
      name: Claim
      type: string
    - jsonPath: .status.publishedNodes[*].nodeID
      name: Worker
      type: string
    - jsonPath: .status.deleting
      name: Deleting
      priority: 1
      type: boolean
    - jsonPath: .spec.volumeID
      name: Handle
      priority: 1
      type: string
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The CSI controller's record of a volume, written before each step that it takes.
        properties:
          spec:
            properties:
              capacityBytes:
                description: Its size when it was created.
                format: int64
                minimum: 0.0
                type: integer
              claimRef:
                description: The claim that it was made for.
                properties:
                  name:
                    type: string
                  namespace:
                    type: string
                  uid:
                    description: Unset if the claim was gone already.
                    type: string
                required:
                - name
                - namespace
                type: object
              resolved:
                description: What the class and the claim said at the first attempt. Every retry uses this.
                properties:
                  dataChunks:
                    description: These three are unset where the pool's hold.
                    format: int32
                    minimum: 0.0
                    type: integer
                  maxSizeBytes:
                    description: The most that it may grow to.
                    format: int64
                    minimum: 0.0
                    type: integer
                  mkfsOptions:
                    description: The arguments for mkfs, separated by spaces.
                    type: string
                  parityChunks:
                    format: int32
                    minimum: 0.0
                    type: integer
                  pool:
                    type: string
                  selectedStorageNode:
                    description: The StorageNode that the claim asks for as its head.
                    type: string
                  services:
                    additionalProperties:
                      type: string
                    description: >-
                      The parameters for its services, from its class, its claim and its attributes
                      class.
                    type: object
                  sourceSnapshot:
                    description: The handle of the snapshot that it is a clone of.
                    type: string
                  sourceVolume:
                    description: The handle of the volume that it is a clone of.
                    type: string
                  stripBytes:
                    format: int64
                    minimum: 0.0
                    type: integer
                  topology:
                    additionalProperties:
                      type: string
                    description: The labels of the workers that can use it.
                    type: object
                  vdoLimitBytes:
                    description: For a clone, the most that its source's dm-vdo can grow to.
                    format: int64
                    minimum: 0.0
                    type: integer
                required:
                - pool
                type: object
              volumeID:
                description: "The handle: the ids of its cluster, its pool and itself, with colons between."
                type: string
              volumeName:
                description: Its name in the control plane.
                type: string
            required:
            - capacityBytes
            - resolved
            - volumeID
            - volumeName
            type: object
            x-kubernetes-validations:
            - message: the spec cannot be changed
              rule: self == oldSelf
          status:
            properties:
              deleting:
                default: false
                description: Once it is set, the volume is never published again.
                type: boolean
              phase:
                enum:
                - Provisioning
                - Ready
                - ControllerPublished
                type: string
              publicationGeneration:
                default: 0
                description: >-
                  Rises with each change to publishedNodes or deleting. The control plane refuses
                  calls with a lower one.
                format: int64
                minimum: 0.0
                type: integer
              publishedNodes:
                default: []
                description: >-
                  An entry is written before its worker gets access, and removed after that is
                  revoked.
                items:
                  properties:
                    accessMode:
                      description: As CSI names it.
                      type: string
                    initiatorID:
                      description: Its NQN.
                      type: string
                    nodeID:
                      description: The worker.
                      type: string
                    readonly:
                      default: false
                      type: boolean
                    revoking:
                      default: false
                      description: >-
                        Its access is being revoked. It keeps out the workers that it would keep out
                        otherwise.
                      type: boolean
                  required:
                  - accessMode
                  - initiatorID
                  - nodeID
                  type: object
                maxItems: 32
                type: array
            type: object
        required:
        - spec
        title: VolumeState
        type: object
    served: true
    storage: true
    subresources:
      status: {}
