# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticclusters.storage.deckhouse.io
spec:
  group: storage.deckhouse.io
  names:
    kind: ElasticCluster
    plural: elasticclusters
    shortNames:
    - ec
    singular: elasticcluster
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.health.status
      name: Health
      type: string
    - jsonPath: .status.osds.knownToCeph
      name: Devices
      type: integer
    - jsonPath: .status.capacity.usedPercent
      name: Used%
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
        description: A storage cluster of whichever workers and unused disks two selectors pick.
        properties:
          spec:
            properties:
              network:
                description: Unset, each node uses its worker's address for everything.
                properties:
                  cluster:
                    description: Those in which the nodes reach each other. They may be the same.
                    items:
                      maxLength: 18
                      minLength: 9
                      pattern: ^([0-9]{1,3}\.){3}[0-9]{1,3}\/[0-9]{1,2}$
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                  public:
                    description: The workers' subnets in which hosts reach the nodes.
                    items:
                      maxLength: 18
                      minLength: 9
                      pattern: ^([0-9]{1,3}\.){3}[0-9]{1,3}\/[0-9]{1,2}$
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                required:
                - cluster
                - public
                type: object
              storage:
                properties:
                  blockDeviceSelector:
                    properties:
                      matchExpressions:
                        items:
                          properties:
                            key:
                              type: string
                            operator:
                              type: string
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                            values:
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        type: object
                    type: object
                  encrypted:
                    default: false
                    description: Every volume is encrypted.
                    type: boolean
                  encryptionKeyStore:
                    description: >-
                      Where the key that wraps the volumes' keys is. Unset, it is in the Secret
                      varve-keys.
                    properties:
                      stronghold:
                        description: Any store with Vault's API.
                        properties:
                          address:
                            description: As the control plane's pods reach it.
                            maxLength: 253
                            minLength: 8
                            pattern: ^https?://[a-zA-Z0-9._-]+(:[0-9]{1,5})?/?$
                            type: string
                          authMountPath:
                            default: kubernetes_local
                            description: The mount of its Kubernetes auth method.
                            maxLength: 128
                            minLength: 1
                            pattern: ^[a-zA-Z0-9._-]+$
                            type: string
                          caCertSecretName:
                            description: A Secret in this namespace, whose entry `cert` has the store's authority.
                            maxLength: 253
                            type: string
                          insecureSkipTLSVerify:
                            description: Accepts any certificate, so that whoever is on the path can have the keys.
                            type: boolean
                          kvPath:
                            description: The mount of its KV version 2 engine.
                            maxLength: 128
                            minLength: 1
                            pattern: ^[a-zA-Z0-9._-]+$
                            type: string
                          role:
                            description: It has to be bound to the service account varve-control-plane.
                            maxLength: 128
                            minLength: 1
                            type: string
                        required:
                        - address
                        - kvPath
                        - role
                        type: object
                      type:
                        default: KubernetesSecret
                        enum:
                        - KubernetesSecret
                        - Stronghold
                        type: string
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .stronghold
                      message: is required with the type Stronghold, and refused with any other
                      rule: has(self.stronghold) == (self.type == 'Stronghold')
                  keyRotation:
                    description: Replaces that key on a schedule. No data is rewritten.
                    properties:
                      enabled:
                        default: false
                        type: boolean
                      schedule:
                        description: A cron expression in UTC, or a word such as @monthly. Weekly if unset.
                        maxLength: 64
                        minLength: 1
                        type: string
                    type: object
                  nodeSelector:
                    properties:
                      matchExpressions:
                        items:
                          properties:
                            key:
                              type: string
                            operator:
                              type: string
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                            values:
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        type: object
                    type: object
                required:
                - blockDeviceSelector
                - nodeSelector
                type: object
                x-kubernetes-validations:
                - fieldPath: .keyRotation
                  message: requires encrypted
                  rule: self.encrypted || !self.?keyRotation.?enabled.orValue(false)
            required:
            - storage
            type: object
            x-kubernetes-validations:
            - fieldPath: .network
              message: cannot be changed
              rule: "(has(oldSelf.network)) ? (has(self.network)) && self.network == oldSelf.network : !(has(self.network))"
            - fieldPath: .storage.encrypted
              message: cannot be changed
              rule: "(has(oldSelf.storage) && has(oldSelf.storage.encrypted)) ? (has(self.storage) && has(self.storage.encrypted)) && self.storage.encrypted == oldSelf.storage.encrypted : !(has(self.storage) && has(self.storage.encrypted))"
            - fieldPath: .storage.encryptionKeyStore
              message: cannot be changed
              rule: "(has(oldSelf.storage) && has(oldSelf.storage.encryptionKeyStore)) ? (has(self.storage) && has(self.storage.encryptionKeyStore)) && self.storage.encryptionKeyStore == oldSelf.storage.encryptionKeyStore : !(has(self.storage) && has(self.storage.encryptionKeyStore))"
          status:
            properties:
              capacity:
                description: >-
                  Of all devices, with every copy counted. It is updated when it has moved by a
                  thousandth.
                properties:
                  available:
                    description: |-
                      Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                      The serialization format is:

                      ``` <quantity>        ::= <signedNumber><suffix>

                      	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                      <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                      	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                      <decimalSI>       ::= m | "" | k | M | G | T | P | E

                      	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                      <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                      No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                      When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                      Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                      - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                      The sign will be omitted unless the number is negative.

                      Examples:

                      - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                      Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                      Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                      This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                    x-kubernetes-int-or-string: true
                  lastUpdated:
                    format: date-time
                    type: string
                  total:
                    description: |-
                      Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                      The serialization format is:

                      ``` <quantity>        ::= <signedNumber><suffix>

                      	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                      <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                      	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                      <decimalSI>       ::= m | "" | k | M | G | T | P | E

                      	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                      <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                      No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                      When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                      Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                      - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                      The sign will be omitted unless the number is negative.

                      Examples:

                      - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                      Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                      Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                      This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                    x-kubernetes-int-or-string: true
                  used:
                    description: |-
                      Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                      The serialization format is:

                      ``` <quantity>        ::= <signedNumber><suffix>

                      	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                      <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                      	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                      <decimalSI>       ::= m | "" | k | M | G | T | P | E

                      	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                      <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                      No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                      When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                      Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                      - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                      The sign will be omitted unless the number is negative.

                      Examples:

                      - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                      Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                      Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                      This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                    x-kubernetes-int-or-string: true
                  usedPercent:
                    type: string
                type: object
              cephFSID:
                description: The cluster's id.
                type: string
              cephTopology:
                description: >-
                  The size that the control plane is to have. It stays raised when the class that
                  raised it is gone.
                properties:
                  lastPromotedAt:
                    format: date-time
                    type: string
                  mgrCount:
                    format: int32
                    maximum: 9.0
                    minimum: 1.0
                    type: integer
                  monCount:
                    format: int32
                    maximum: 9.0
                    minimum: 1.0
                    type: integer
                  reason:
                    description: Standard, HighRedundancyESCPresent or StickyHighWaterMark.
                    type: string
                required:
                - mgrCount
                - monCount
                type: object
              cephVersion:
                description: Releases of Varve.
                properties:
                  requested:
                    description: The operator's, if the cluster is to run its image.
                    type: string
                  running:
                    description: Set while the control plane and all nodes that are online agree.
                    type: string
                  upgradeProgress:
                    properties:
                      completed:
                        format: int32
                        minimum: 0.0
                        type: integer
                      lastTransitionTime:
                        format: date-time
                        type: string
                      phase:
                        enum:
                        - Completed
                        - MonUpgrading
                        - MgrUpgrading
                        - MdsUpgrading
                        - OsdUpgrading
                        type: string
                      total:
                        format: int32
                        minimum: 0.0
                        type: integer
                    required:
                    - completed
                    - phase
                    - total
                    type: object
                type: object
              conditions:
                description: >-
                  StorageReady, CephClusterReady, CredentialsReady, CsiCephReady, UpgradeReady,
                  UpgradeInProgress and Ready.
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
              credentialsRef:
                description: "Unset: the identity of the cluster is on its devices."
                properties:
                  name:
                    type: string
                type: object
              dataDirHostPath:
                description: >-
                  The folder on workers that has the control plane's store, unless that is on a
                  class or elsewhere.
                maxLength: 255
                type: string
              health:
                properties:
                  checks:
                    description: What is wrong, worst first.
                    items:
                      properties:
                        message:
                          type: string
                        name:
                          type: string
                        severity:
                          enum:
                          - HEALTH_OK
                          - HEALTH_WARN
                          - HEALTH_ERR
                          type: string
                      required:
                      - message
                      - name
                      - severity
                      type: object
                    type: array
                  lastChecked:
                    description: >-
                      When it last changed. The operator stays connected, and notices a change at
                      once.
                    format: date-time
                    type: string
                  message:
                    type: string
                  status:
                    enum:
                    - HEALTH_OK
                    - HEALTH_WARN
                    - HEALTH_ERR
                    type: string
                type: object
              mgrs:
                description: The replicas of the control plane.
                properties:
                  byVersion:
                    items:
                      properties:
                        count:
                          format: int32
                          minimum: 0.0
                          type: integer
                        version:
                          type: string
                      required:
                      - count
                      - version
                      type: object
                    type: array
                  knownToCeph:
                    description: Those that are ready.
                    format: int32
                    minimum: 0.0
                    type: integer
                required:
                - knownToCeph
                type: object
              monEndpoints:
                description: HOST:PORT of each replica.
                items:
                  type: string
                type: array
              monMaxId:
                description: The number of the last member of the store.
                type: string
              mons:
                description: The members of its store.
                properties:
                  byVersion:
                    items:
                      properties:
                        count:
                          format: int32
                          minimum: 0.0
                          type: integer
                        version:
                          type: string
                      required:
                      - count
                      - version
                      type: object
                    type: array
                  knownToCeph:
                    description: Those that are ready.
                    format: int32
                    minimum: 0.0
                    type: integer
                required:
                - knownToCeph
                type: object
              observedGeneration:
                description: The generation of the spec that this status answers.
                format: int64
                type: integer
              osds:
                properties:
                  byVersion:
                    description: By the release of their node, the commonest first.
                    items:
                      properties:
                        count:
                          format: int32
                          minimum: 0.0
                          type: integer
                        version:
                          type: string
                      required:
                      - count
                      - version
                      type: object
                    type: array
                  desired:
                    description: Those that have been picked.
                    format: int32
                    minimum: 0.0
                    type: integer
                  knownToCeph:
                    description: Those that are online.
                    format: int32
                    minimum: 0.0
                    type: integer
                required:
                - desired
                - knownToCeph
                type: object
              phase:
                enum:
                - Pending
                - InProgress
                - Ready
                - Error
                type: string
            type: object
            x-kubernetes-validations:
            - fieldPath: .dataDirHostPath
              message: can be cleared, and not changed
              rule: "!has(self.dataDirHostPath) || !has(oldSelf.dataDirHostPath) || self.dataDirHostPath == oldSelf.dataDirHostPath"
        required:
        - spec
        title: ElasticCluster
        type: object
        x-kubernetes-validations:
        - message: the name has at most 30 characters, and no dot
          rule: self.metadata.name.matches('^[a-z0-9-]{1,30}$')
    served: true
    storage: true
    subresources:
      status: {}
