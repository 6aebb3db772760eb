# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: controlplanes.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: ControlPlane
    plural: controlplanes
    singular: controlplane
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.endpoint
      name: Endpoint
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
        description: The control plane of the storage clusters in this namespace.
        properties:
          spec:
            properties:
              source:
                description: Where the control plane runs.
                properties:
                  local:
                    description: The operator installs it.
                    properties:
                      adminTokenSecretRef:
                        description: "Has no meaning: callers are known by their certificates."
                        properties:
                          name:
                            description: A Secret in the same namespace.
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                      foundationDB:
                        description: "The store: etcd's members, or with one replica the volume of its embedded store."
                        properties:
                          nodeSelector:
                            additionalProperties:
                              type: string
                            description: The workers that may hold the store.
                            type: object
                          replicas:
                            default: 3
                            description: The number of etcd's members.
                            format: int32
                            maximum: 9.0
                            minimum: 1.0
                            type: integer
                          resources:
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
                          storageClassName:
                            description: >-
                              A class that is not Varve's. Without one, each member has a folder on the
                              worker where it first ran.
                            type: string
                        type: object
                      image:
                        description: Varve's image. Storage nodes run it too, unless their cluster names another.
                        type: string
                      imagePullPolicy:
                        default: IfNotPresent
                        enum:
                        - Always
                        - Never
                        - IfNotPresent
                        type: string
                      nodeSelector:
                        additionalProperties:
                          type: string
                        description: For the replicas, and for etcd unless it has its own.
                        type: object
                      observability:
                        description: "Has no meaning: Varve sets up no Graylog or OpenSearch."
                        properties:
                          enableMonitoring:
                            type: boolean
                          secretRef:
                            properties:
                              name:
                                description: A Secret in the same namespace.
                                minLength: 1
                                type: string
                            required:
                            - name
                            type: object
                        type: object
                        x-kubernetes-validations:
                        - fieldPath: .secretRef
                          message: is required with enableMonitoring
                          rule: "!self.?enableMonitoring.orValue(false) || has(self.secretRef)"
                      replicas:
                        default: 2
                        description: >-
                          One replica has an embedded store. Several share an etcd, which the operator
                          installs.
                        format: int32
                        maximum: 9.0
                        minimum: 1.0
                        type: integer
                      resources:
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
                      tls:
                        default:
                          enableTLS: true
                          enableMutualTLS: true
                          provider: cert-manager
                        description: Every connection uses mutual TLS.
                        properties:
                          enableMutualTLS:
                            default: true
                            description: Client certificates are required whatever this says.
                            type: boolean
                          enableTLS:
                            default: true
                            description: TLS is used whatever this says.
                            type: boolean
                          provider:
                            default: cert-manager
                            description: |-
                              With cert-manager, the authority comes from the issuer that the chart names, or else from the operator.
                              With OpenShift, the replicas serve with a certificate from its service CA.
                            enum:
                            - cert-manager
                            - OpenShift
                            type: string
                        type: object
                      tolerations:
                        description: For the replicas and for etcd.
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
                    required:
                    - image
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .replicas
                      message: >-
                        cannot change between one and several, which keep their records in different
                        stores
                      rule: (self.replicas == 1) == (oldSelf.replicas == 1)
                    - fieldPath: .foundationDB.replicas
                      message: cannot be changed
                      rule: "(has(oldSelf.foundationDB) && has(oldSelf.foundationDB.replicas)) ? (has(self.foundationDB) && has(self.foundationDB.replicas)) && self.foundationDB.replicas == oldSelf.foundationDB.replicas : !(has(self.foundationDB) && has(self.foundationDB.replicas))"
                    - fieldPath: .foundationDB.storageClassName
                      message: cannot be changed
                      rule: "(has(oldSelf.foundationDB) && has(oldSelf.foundationDB.storageClassName)) ? (has(self.foundationDB) && has(self.foundationDB.storageClassName)) && self.foundationDB.storageClassName == oldSelf.foundationDB.storageClassName : !(has(self.foundationDB) && has(self.foundationDB.storageClassName))"
                    - fieldPath: .tls.provider
                      message: cannot be changed
                      rule: "(has(oldSelf.tls) && has(oldSelf.tls.provider)) ? (has(self.tls) && has(self.tls.provider)) && self.tls.provider == oldSelf.tls.provider : !(has(self.tls) && has(self.tls.provider))"
                  managed:
                    description: It runs elsewhere.
                    properties:
                      caBundleSecretRef:
                        description: >-
                          Holds, as ca.crt, further authorities that the control plane's own certificate
                          may come from.
                        properties:
                          name:
                            description: A Secret in the same namespace.
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                      credentialsSecretRef:
                        description: >-
                          Holds the control plane's authority as ca.crt and ca.key, from which the
                          operator issues identities.
                        properties:
                          name:
                            description: A Secret in the same namespace.
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                      endpoint:
                        description: >-
                          https://HOST:PORT. The annotation varve.io/endpoints lists further replicas,
                          with commas between.
                        pattern: ^https?://[a-zA-Z0-9.-]+(:[0-9]{1,5})?(/.*)?$
                        type: string
                      storageNodeImage:
                        description: >-
                          The image of storage nodes whose cluster names none. Unset, it is the
                          operator's.
                        type: string
                    required:
                    - endpoint
                    type: object
                type: object
                x-kubernetes-validations:
                - message: set either local or managed
                  rule: has(self.local) != has(self.managed)
                - message: >-
                    cannot change between local and managed, since the volumes are on record in the
                    present one
                  rule: has(self.local) == has(oldSelf.local)
            required:
            - source
            type: object
          status:
            properties:
              activeOpsRef:
                description: The operation that has the lock on it.
                type: string
              components:
                description: The workloads that the operator has installed.
                items:
                  properties:
                    desired:
                      format: int32
                      minimum: 0.0
                      type: integer
                    essential:
                      description: Whether the control plane stops without it.
                      type: boolean
                    name:
                      type: string
                    ready:
                      format: int32
                      minimum: 0.0
                      type: integer
                  required:
                  - name
                  type: object
                type: array
              endpoint:
                description: The URL of its first replica.
                type: string
              lastChecked:
                description: >-
                  When the phase last changed. The operator stays connected, and notices a change
                  at once.
                format: date-time
                type: string
              message:
                description: Why it is in this phase, or what it waits for.
                type: string
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              phase:
                enum:
                - Installing
                - Available
                - Degraded
                - Unavailable
                type: string
              step:
                description: Set while it is being installed.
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
              version:
                type: string
            type: object
        required:
        - spec
        title: ControlPlane
        type: object
        x-kubernetes-validations:
        - message: a ControlPlane is named simplyblock
          rule: self.metadata.name == 'simplyblock'
    served: true
    storage: true
    subresources:
      status: {}
