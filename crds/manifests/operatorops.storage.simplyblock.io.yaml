# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: operatorops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: OperatorOps
    plural: operatorops
    shortNames:
    - oops
    singular: operatorops
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.configRef
      name: Config
      type: string
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.step.state
      name: Step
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
          Looks for unused drives on the workers, and writes a ClusterDeploymentConfig to
          review.
        properties:
          spec:
            properties:
              abort:
                default: false
                description: Calls it off, in a step that can be undone. No other field can be changed.
                type: boolean
              action:
                enum:
                - Discover
                type: string
              discover:
                properties:
                  clusterRef:
                    description: The StorageCluster that the draft adds nodes to, in place of making one.
                    maxLength: 63
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                  configName:
                    description: The name of the draft. Unset, it is made from the time.
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                  deviceFilter:
                    properties:
                      blockAllowList:
                        description: >-
                          Only these. A partition, loop device or mapped device is offered only if it is
                          here.
                        items:
                          maxLength: 255
                          pattern: ^/dev/[a-zA-Z0-9._:/-]+$
                          type: string
                        maxItems: 128
                        type: array
                      blockDenyList:
                        items:
                          maxLength: 255
                          pattern: ^/dev/[a-zA-Z0-9._:/-]+$
                          type: string
                        maxItems: 128
                        type: array
                      driveSizeRange:
                        description: As in 1T-4T.
                        maxLength: 255
                        type: string
                      pcieAllowList:
                        items:
                          maxLength: 32
                          pattern: ^[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]$
                          type: string
                        maxItems: 128
                        type: array
                      pcieDenyList:
                        items:
                          maxLength: 32
                          pattern: ^[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]$
                          type: string
                        maxItems: 128
                        type: array
                      pcieModel:
                        description: Only drives whose model contains this.
                        maxLength: 255
                        type: string
                    type: object
                  enableControlPlaneNodes:
                    description: Also looks at the machines of Kubernetes's control plane.
                    type: boolean
                  enableLogicalBlockDevices:
                    description: Offers any disk by path, in place of NVMe drives by PCI address.
                    type: boolean
                  enablePartitionedDevices:
                    description: >-
                      Also offers unused disks with a partition table. The draft then has
                      enableDriveFormat.
                    type: boolean
                  forceJournalDevice:
                    description: "Not supported: journals take a share of every drive."
                    type: boolean
                  nodeSelector:
                    additionalProperties:
                      type: string
                    type: object
                  tolerations:
                    description: For the probes, and for the nodes of the draft.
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
                    maxItems: 32
                    type: array
                  workers:
                    description: The workers to look at. With neither this nor a selector, all are.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 128
                    type: array
                type: object
                x-kubernetes-validations:
                - fieldPath: .nodeSelector
                  message: cannot be set beside workers
                  rule: "!has(self.workers) || !has(self.nodeSelector)"
            required:
            - action
            type: object
            x-kubernetes-validations:
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
            - fieldPath: .discover
              message: cannot be changed
              rule: "(has(oldSelf.discover)) ? (has(self.discover)) && self.discover == oldSelf.discover : !(has(self.discover))"
          status:
            properties:
              completedAt:
                format: date-time
                type: string
              configRef:
                description: The draft.
                type: string
              environment:
                enum:
                - Vanilla
                - OpenShift
                - Rancher
                - K3s
                - Talos
                type: string
              memo:
                additionalProperties:
                  type: string
                description: What one step notes for later ones. It is no part of the API.
                type: object
              message:
                description: What it waits for, or why it ended as it did.
                type: string
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
                - Aborted
                type: string
              startedAt:
                description: When it got its turn.
                format: date-time
                type: string
              step:
                description: >-
                  It is stored before the step does anything. Once the operation has ended, it is
                  the last one.
                properties:
                  deadline:
                    description: When it will have taken too long.
                    format: date-time
                    type: string
                  state:
                    description: The step that is under way.
                    type: string
                required:
                - state
                type: object
              workers:
                description: Those that are probed. It is fixed in the first step.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: OperatorOps
        type: object
        x-kubernetes-validations:
        - message: "an operation that has ended cannot be changed: create another"
          rule: >-
            oldSelf.?status.?phase.orValue('Pending') in ['Pending', 'Running'] ||
            self.spec.abort == oldSelf.spec.abort
    served: true
    storage: true
    subresources:
      status: {}
