# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storagesitedeployments.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageSiteDeployment
    plural: storagesitedeployments
    shortNames:
    - ssd
    singular: storagesitedeployment
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.cluster
      name: Cluster
      type: string
    - jsonPath: .spec.approved
      name: Approved
      type: boolean
    - jsonPath: .status.phase
      name: Phase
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
          Has a managed cluster discover, size and deploy its storage. Deleting it leaves
          the storage.
        properties:
          spec:
            properties:
              approved:
                default: false
                type: boolean
              cluster:
                description: The ManagedCluster.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              discover:
                description: A change runs another discovery, which rewrites the draft.
                properties:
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
                    type: boolean
                  enableLogicalBlockDevices:
                    type: boolean
                  nodeSelector:
                    additionalProperties:
                      type: string
                    type: object
                  workers:
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 128
                    type: array
                type: object
              draftName:
                default: site-draft
                description: The ClusterDeploymentConfig there.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              siteNamespace:
                default: simplyblock
                description: The operator's namespace there.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              sizing:
                description: It is written over the draft's cluster.
                properties:
                  enableDriveFormat:
                    type: boolean
                  enableJournalDevice:
                    type: boolean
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
                  vcpuCount:
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                type: object
            required:
            - cluster
            type: object
            x-kubernetes-validations:
            - fieldPath: .cluster
              message: cannot be changed
              rule: "(has(oldSelf.cluster)) ? (has(self.cluster)) && self.cluster == oldSelf.cluster : !(has(self.cluster))"
            - fieldPath: .siteNamespace
              message: cannot be changed
              rule: "(has(oldSelf.siteNamespace)) ? (has(self.siteNamespace)) && self.siteNamespace == oldSelf.siteNamespace : !(has(self.siteNamespace))"
            - fieldPath: .draftName
              message: cannot be changed
              rule: "(has(oldSelf.draftName)) ? (has(self.draftName)) && self.draftName == oldSelf.draftName : !(has(self.draftName))"
            - fieldPath: .approved
              message: cannot be taken back
              rule: "!oldSelf.approved || self.approved"
            - fieldPath: .discover
              message: cannot be changed once it is approved
              rule: "!oldSelf.approved || (has(oldSelf.discover) ? has(self.discover) && self.discover == oldSelf.discover : !has(self.discover))"
          status:
            properties:
              conditions:
                description: Delivered, Discovered, Approved and Ready.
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
              draft:
                properties:
                  approved:
                    type: boolean
                  cluster:
                    description: Its fields are those of a StorageCluster, and of its storageNodes.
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
                  message:
                    type: string
                  name:
                    type: string
                  nodeRefs:
                    items:
                      type: string
                    type: array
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
                    type: array
                  phase:
                    type: string
                required:
                - approved
                - name
                - nodeSets
                type: object
              message:
                type: string
              observedGeneration:
                format: int64
                type: integer
              phase:
                enum:
                - Pending
                - Discovering
                - Drafted
                - Deploying
                - Online
                - Failed
                type: string
              storageCluster:
                properties:
                  name:
                    type: string
                  nodes:
                    items:
                      properties:
                        hostname:
                          type: string
                        name:
                          type: string
                        phase:
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  phase:
                    type: string
                  pool:
                    type: string
                  uuid:
                    type: string
                required:
                - name
                - nodes
                - pool
                type: object
              workName:
                description: The ManifestWork.
                type: string
            type: object
        required:
        - spec
        title: StorageSiteDeployment
        type: object
    served: true
    storage: true
    subresources:
      status: {}
