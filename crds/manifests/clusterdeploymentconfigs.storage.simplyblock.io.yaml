# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterdeploymentconfigs.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: ClusterDeploymentConfig
    plural: clusterdeploymentconfigs
    shortNames:
    - cdc
    singular: clusterdeploymentconfig
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.approved
      name: Approved
      type: boolean
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.clusterRef
      name: Cluster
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
          A cluster, or more nodes for one, as a document to review. Nothing reads it
          once it is expanded.
        properties:
          spec:
            properties:
              approved:
                default: false
                description: Until this is true, the document is only checked.
                type: boolean
              cluster:
                description: The StorageCluster to make, unless there is a clusterRef.
                properties:
                  allowCompact:
                    type: boolean
                  backup:
                    properties:
                      bucket:
                        description: NAME, or NAME/PREFIX.
                        type: string
                      credentialsSecretRef:
                        description: Holds access_key_id and secret_access_key, and ca.crt if the endpoint needs one.
                        properties:
                          name:
                            description: A Secret in the same namespace.
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                      endpoint:
                        pattern: ^https?://[a-zA-Z0-9.-]+(:[0-9]{1,5})?(/.*)?$
                        type: string
                      region:
                        type: string
                    required:
                    - bucket
                    - credentialsSecretRef
                    - endpoint
                    type: object
                  containerResources:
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
                  enableAtomicity4K:
                    type: boolean
                  enableChecksumValidation:
                    type: boolean
                  enableDriveFormat:
                    description: Erases what the listed devices hold, unless that is Varve's data.
                    type: boolean
                  enableFailureDomains:
                    type: boolean
                  enableJournalDevice:
                    type: boolean
                  enableNodeAffinity:
                    type: boolean
                  fabricType:
                    type: string
                  initContainerResources:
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
                  kms:
                    properties:
                      vault:
                        properties:
                          endpoint:
                            pattern: ^https?://[a-zA-Z0-9.-]+(:[0-9]{1,5})?(/.*)?$
                            type: string
                          profile:
                            description: >-
                              Logs in by the entries PROFILE.role and so on of the Secret varve-vault, and by
                              no others.
                            maxLength: 63
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                            type: string
                        required:
                        - endpoint
                        type: object
                    type: object
                  maxSubsystemCount:
                    format: int32
                    maximum: 4096.0
                    minimum: 1.0
                    type: integer
                  minHugePagesSize:
                    type: string
                  name:
                    maxLength: 55
                    minLength: 1
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                  nodeProvisioningBudget:
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                  nodesPerSocket:
                    format: int32
                    maximum: 8.0
                    minimum: 1.0
                    type: integer
                  openshift:
                    properties:
                      machineConfigPool:
                        default: worker
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                    type: object
                  ports:
                    properties:
                      nodeAgent:
                        description: Its snodeApiPort.
                        format: int32
                        maximum: 65535.0
                        minimum: 1024.0
                        type: integer
                      nvmf:
                        description: The cluster's nvmfBasePort.
                        format: int32
                        maximum: 65535.0
                        minimum: 1024.0
                        type: integer
                      rpc:
                        description: Its rpcBasePort.
                        format: int32
                        maximum: 65535.0
                        minimum: 1024.0
                        type: integer
                    type: object
                  socketsToUse:
                    items:
                      maxLength: 16
                      type: string
                    maxItems: 16
                    type: array
                  stripe:
                    properties:
                      dataChunks:
                        description: "k: the data strips of a row. Unset, it is 2."
                        format: int32
                        maximum: 255.0
                        minimum: 1.0
                        type: integer
                      parityChunks:
                        description: "m: how many failure domains may be lost. Unset, it is 1."
                        format: int32
                        maximum: 255.0
                        minimum: 0.0
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: dataChunks+parityChunks is one of 1+0, 1+1, 2+1, 4+1, 1+2, 2+2 and 4+2
                      rule: "[self.?dataChunks.orValue(2), self.?parityChunks.orValue(1)] in [[1,0], [1,1], [2,1], [4,1], [1,2], [2,2], [4,2]]"
                  tolerations:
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
                  vcpuCount:
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                required:
                - name
                type: object
              clusterRef:
                description: The StorageCluster that gets the nodes.
                maxLength: 63
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              edgeCluster:
                description: A note likewise.
                type: boolean
              environment:
                description: "A note for the reviewer: Varve runs alike on all."
                enum:
                - Vanilla
                - OpenShift
                - Rancher
                - K3s
                - Talos
                type: string
              hostOS:
                description: A note likewise.
                properties:
                  distro:
                    maxLength: 63
                    pattern: ^[a-z0-9][a-z0-9._-]*$
                    type: string
                  family:
                    enum:
                    - Debian
                    - RedHat
                    - SUSE
                    - Alpine
                    - Arch
                    type: string
                type: object
              images:
                properties:
                  nodeAgent:
                    description: That of a new cluster's nodes.
                    properties:
                      image:
                        type: string
                      imagePullPolicy:
                        enum:
                        - Always
                        - Never
                        - IfNotPresent
                        type: string
                    type: object
                  spdk:
                    description: "Has no meaning: there is no SPDK."
                    properties:
                      image:
                        type: string
                      imagePullPolicy:
                        enum:
                        - Always
                        - Never
                        - IfNotPresent
                        type: string
                    type: object
                  spdkProxy:
                    description: Has no meaning.
                    properties:
                      image:
                        type: string
                      imagePullPolicy:
                        enum:
                        - Always
                        - Never
                        - IfNotPresent
                        type: string
                    type: object
                type: object
              nodeSets:
                items:
                  properties:
                    groups:
                      items:
                        description: Workers that are alike.
                        properties:
                          dataInterfaces:
                            description: Likewise.
                            items:
                              maxLength: 63
                              type: string
                            maxItems: 32
                            type: array
                          devices:
                            description: >-
                              All groups of a cluster use the same one of these. The nodes of a worker are
                              dealt them in turn.
                            properties:
                              block:
                                items:
                                  maxLength: 255
                                  pattern: ^/dev/[a-zA-Z0-9._:/-]+$
                                  type: string
                                maxItems: 128
                                type: array
                              nvme:
                                items:
                                  maxLength: 32
                                  pattern: ^[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]$
                                  type: string
                                maxItems: 128
                                type: array
                            type: object
                            x-kubernetes-validations:
                            - message: set either nvme or block
                              rule: has(self.nvme) != has(self.block)
                          failureDomain:
                            maxLength: 63
                            pattern: ^([a-zA-Z0-9]([-_.a-zA-Z0-9]*[a-zA-Z0-9])?)?$
                            type: string
                          journalManager:
                            description: "Not supported: a journal set follows from its volume's scheme."
                            properties:
                              count:
                                description: The members of a journal set.
                                format: int32
                                maximum: 255.0
                                minimum: 3.0
                                type: integer
                              percentPerDevice:
                                description: The part of each device that is kept for journals.
                                format: int32
                                maximum: 100.0
                                minimum: 1.0
                                type: integer
                            type: object
                          mgmtInterface:
                            description: A cluster has one such setting, so the groups that name one have to agree.
                            maxLength: 63
                            type: string
                          name:
                            maxLength: 253
                            type: string
                          reservedSystemCPU:
                            maxLength: 63
                            pattern: ^[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*$
                            type: string
                          spdkSystemMemory:
                            description: The memory cap of each node.
                            maxLength: 32
                            pattern: ^[0-9]+([GgMm][Ii]?[Bb]?)?$
                            type: string
                          workers:
                            items:
                              maxLength: 253
                              type: string
                            maxItems: 200
                            minItems: 1
                            type: array
                        required:
                        - name
                        - workers
                        type: object
                      maxItems: 64
                      minItems: 1
                      type: array
                    name:
                      description: It becomes the nodeSet of its nodes.
                      maxLength: 253
                      type: string
                  required:
                  - groups
                  - name
                  type: object
                maxItems: 64
                minItems: 1
                type: array
            required:
            - nodeSets
            type: object
            x-kubernetes-validations:
            - message: set either cluster or clusterRef
              rule: has(self.clusterRef) || has(self.cluster)
          status:
            properties:
              clusterRef:
                description: The StorageCluster that it has made or grown.
                type: string
              expansionStartedAt:
                format: date-time
                type: string
              message:
                description: For a draft, what approving it would do, or what is wrong with it.
                type: string
              nodeRefs:
                description: The StorageNodes that it has made.
                items:
                  type: string
                type: array
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              phase:
                enum:
                - Draft
                - Expanding
                - Expanded
                - Failed
                type: string
              step:
                description: Set while it is being expanded.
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
            type: object
        required:
        - spec
        title: ClusterDeploymentConfig
        type: object
    served: true
    storage: true
    subresources:
      status: {}
