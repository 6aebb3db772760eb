# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pillarstores.pillar-csi.bhyoo.com
spec:
  group: pillar-csi.bhyoo.com
  names:
    kind: PillarStore
    plural: pillarstores
    singular: pillarstore
    categories:
    - varve
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.agentRef
      name: Agent
      type: string
    - jsonPath: .status.capacity.available
      name: Available
      type: string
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
        description: A volume group or a ZFS pool of a PillarAgent.
        properties:
          spec:
            properties:
              agentRef:
                maxLength: 253
                minLength: 1
                type: string
              backend:
                properties:
                  lvm:
                    properties:
                      provisioningMode:
                        default: linear
                        description: Only thin volumes have snapshots. They need a thinPool.
                        enum:
                        - linear
                        - thin
                        type: string
                      thinPool:
                        description: It has to be the one that the agent was given.
                        maxLength: 127
                        type: string
                      volumeGroup:
                        maxLength: 127
                        minLength: 1
                        type: string
                    required:
                    - volumeGroup
                    type: object
                  zfs:
                    properties:
                      parentDataset:
                        description: It has to be the one that the agent was given.
                        maxLength: 127
                        type: string
                      pool:
                        maxLength: 127
                        minLength: 1
                        type: string
                      properties:
                        additionalProperties:
                          type: string
                        description: For each new volume, such as compression or volblocksize.
                        type: object
                      volumeType:
                        default: zvol
                        enum:
                        - zvol
                        type: string
                    required:
                    - pool
                    type: object
                type: object
                x-kubernetes-validations:
                - message: set either zfs or lvm
                  rule: has(self.zfs) != has(self.lvm)
            required:
            - agentRef
            - backend
            type: object
            x-kubernetes-validations:
            - fieldPath: .agentRef
              message: cannot be changed
              rule: "(has(oldSelf.agentRef)) ? (has(self.agentRef)) && self.agentRef == oldSelf.agentRef : !(has(self.agentRef))"
            - fieldPath: .backend.lvm.volumeGroup
              message: cannot be changed
              rule: "(has(oldSelf.backend) && has(oldSelf.backend.lvm) && has(oldSelf.backend.lvm.volumeGroup)) ? (has(self.backend) && has(self.backend.lvm) && has(self.backend.lvm.volumeGroup)) && self.backend.lvm.volumeGroup == oldSelf.backend.lvm.volumeGroup : !(has(self.backend) && has(self.backend.lvm) && has(self.backend.lvm.volumeGroup))"
            - fieldPath: .backend.zfs.pool
              message: cannot be changed
              rule: "(has(oldSelf.backend) && has(oldSelf.backend.zfs) && has(oldSelf.backend.zfs.pool)) ? (has(self.backend) && has(self.backend.zfs) && has(self.backend.zfs.pool)) && self.backend.zfs.pool == oldSelf.backend.zfs.pool : !(has(self.backend) && has(self.backend.zfs) && has(self.backend.zfs.pool))"
          status:
            properties:
              capacity:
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
                type: object
              conditions:
                description: AgentReady, PoolDiscovered, BackendSupported and Ready.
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
            type: object
        required:
        - spec
        title: PillarStore
        type: object
    served: true
    storage: true
    subresources:
      status: {}
