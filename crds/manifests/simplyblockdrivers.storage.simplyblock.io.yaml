# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: simplyblockdrivers.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: SimplyblockDriver
    plural: simplyblockdrivers
    shortNames:
    - sbd
    singular: simplyblockdriver
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.nodesReady
      name: Ready
      type: integer
    - jsonPath: .status.nodesTotal
      name: Workers
      type: integer
    - jsonPath: .status.controllerReady
      name: Controller
      type: boolean
    - jsonPath: .spec.driverName
      name: Driver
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
        description: "The CSI driver: its controller plugin, and a node plugin on each worker."
        properties:
          spec:
            properties:
              controllerNodeSelector:
                additionalProperties:
                  type: string
                type: object
              controllerReplicas:
                default: 1
                format: int32
                maximum: 65535.0
                minimum: 1.0
                type: integer
              controllerResources:
                properties:
                  claims:
                    items:
                      properties:
                        name:
                          type: string
                        request:
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  limits:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                      pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                    type: object
                  requests:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                      pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                    type: object
                type: object
              controllerTolerations:
                items:
                  properties:
                    effect:
                      type: string
                      enum:
                      - ""
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                    key:
                      type: string
                    operator:
                      type: string
                      enum:
                      - ""
                      - Equal
                      - Exists
                      - Gt
                      - Lt
                    tolerationSeconds:
                      format: int64
                      type: integer
                    value:
                      type: string
                  type: object
                type: array
              driverName:
                default: csi.simplyblock.io
                description: What classes name as their provisioner.
                maxLength: 63
                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                type: string
              enableServiceAccountAuth:
                default: false
                description: "Has no meaning: the plugins are known by their certificates."
                type: boolean
              enableVolumeSnapshots:
                default: true
                type: boolean
              image:
                description: Unset, it is the operator's.
                type: string
              imagePullPolicy:
                default: Always
                enum:
                - Always
                - Never
                - IfNotPresent
                type: string
              nodeResources:
                properties:
                  claims:
                    items:
                      properties:
                        name:
                          type: string
                        request:
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  limits:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                      pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                    type: object
                  requests:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                      pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                    type: object
                type: object
              nodeSelector:
                additionalProperties:
                  type: string
                description: The workers that can attach volumes.
                type: object
              pnfs:
                properties:
                  enablePNFS:
                    default: false
                    description: Lets the node plugin serve shared filesystems.
                    type: boolean
                type: object
              sidecarImages:
                description: In place of those that the chart names.
                properties:
                  attacher:
                    type: string
                  csiAddons:
                    description: It runs only if it has an image, and needs the CRDs of csi-addons.
                    type: string
                  healthMonitor:
                    description: It runs only if it has an image.
                    type: string
                  nodeDriverRegistrar:
                    type: string
                  provisioner:
                    type: string
                  resizer:
                    type: string
                  snapshotMetadata:
                    type: string
                  snapshotter:
                    type: string
                type: object
              tls:
                description: >-
                  The plugins use mutual TLS under the control plane's authority whatever this
                  says.
                properties:
                  enableMutualTLS:
                    default: false
                    type: boolean
                  enableTLS:
                    default: false
                    type: boolean
                  provider:
                    default: cert-manager
                    enum:
                    - cert-manager
                    - OpenShift
                    type: string
                type: object
              tolerations:
                description: For the node plugin.
                items:
                  properties:
                    effect:
                      type: string
                      enum:
                      - ""
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                    key:
                      type: string
                    operator:
                      type: string
                      enum:
                      - ""
                      - Equal
                      - Exists
                      - Gt
                      - Lt
                    tolerationSeconds:
                      format: int64
                      type: integer
                    value:
                      type: string
                  type: object
                type: array
            type: object
            x-kubernetes-validations:
            - fieldPath: .driverName
              message: cannot be changed
              rule: "(has(oldSelf.driverName)) ? (has(self.driverName)) && self.driverName == oldSelf.driverName : !(has(self.driverName))"
          status:
            properties:
              controllerReady:
                type: boolean
              message:
                description: Why it is in this phase, or what it waits for.
                type: string
              nodesReady:
                default: 0
                format: int32
                minimum: 0.0
                type: integer
              nodesTotal:
                default: 0
                format: int32
                minimum: 0.0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              origin:
                description: Whether the CSIDriver object was there before.
                enum:
                - Created
                - Adopted
                type: string
              phase:
                enum:
                - Installing
                - Ready
                - Degraded
                - Unavailable
                type: string
              snapshotSupport:
                description: Who installed the snapshot API.
                enum:
                - Detected
                - Installed
                type: string
              version:
                description: Set if the plugins run the operator's own image.
                type: string
            type: object
        required:
        - spec
        title: SimplyblockDriver
        type: object
        x-kubernetes-validations:
        - message: the name has at most 40 characters
          rule: self.metadata.name.size() <= 40
    served: true
    storage: true
    subresources:
      status: {}
