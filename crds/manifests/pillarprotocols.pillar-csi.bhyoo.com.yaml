# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pillarprotocols.pillar-csi.bhyoo.com
spec:
  group: pillar-csi.bhyoo.com
  names:
    kind: PillarProtocol
    plural: pillarprotocols
    singular: pillarprotocol
    categories:
    - varve
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.storageClassCount
      name: Classes
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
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
        description: How volumes are exported. Any number of classes may share it.
        properties:
          spec:
            properties:
              protocol:
                properties:
                  nvmeofTcp:
                    properties:
                      acl:
                        default: false
                        description: >-
                          Lets in only the workers that a volume is attached to. Without it, whoever
                          reaches the port can write.
                        type: boolean
                      ctrlLossTmo:
                        description: >-
                          The seconds after which a host gives a silent agent up, and fails I/O. Unset,
                          it never does.
                        format: int32
                        minimum: 0.0
                        type: integer
                      inCapsuleDataSize:
                        description: >-
                          The largest write that comes with its command. At most 32768 count, which is
                          also the default.
                        format: int32
                        minimum: 1024.0
                        type: integer
                      maxQueueSize:
                        description: The depth that hosts ask for each queue. They get at most 128.
                        format: int32
                        maximum: 1024.0
                        minimum: 16.0
                        type: integer
                      port:
                        default: 4420
                        format: int32
                        maximum: 65535.0
                        minimum: 1.0
                        type: integer
                      reconnectDelay:
                        description: The seconds between its attempts to reconnect. Unset or 0, it is 1.
                        format: int32
                        minimum: 0.0
                        type: integer
                    type: object
                type: object
                x-kubernetes-validations:
                - message: set nvmeofTcp, the only protocol
                  rule: has(self.nvmeofTcp)
            required:
            - protocol
            type: object
          status:
            properties:
              activeAgents:
                description: The agents of their stores.
                items:
                  type: string
                type: array
              conditions:
                description: Ready.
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
              storageClassCount:
                description: The PillarStorageClasses that refer to it.
                format: int32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: PillarProtocol
        type: object
    served: true
    storage: true
    subresources:
      status: {}
