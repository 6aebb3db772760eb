# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pillaragents.pillar-csi.bhyoo.com
spec:
  group: pillar-csi.bhyoo.com
  names:
    kind: PillarAgent
    plural: pillaragents
    singular: pillaragent
    categories:
    - varve
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.resolvedAddress
      name: Address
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
        description: A machine with LVM or ZFS pools, and the agent that exports their volumes.
        properties:
          spec:
            properties:
              external:
                description: A machine outside the cluster, on which you run it.
                properties:
                  address:
                    description: An IP address that the machine itself has, or a name for one.
                    maxLength: 253
                    minLength: 1
                    type: string
                  port:
                    description: For the agent's gRPC.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                required:
                - address
                - port
                type: object
              nodeRef:
                description: A worker, on which the operator runs the agent.
                properties:
                  addressSelector:
                    description: A CIDR that picks among those.
                    maxLength: 43
                    type: string
                  addressType:
                    default: InternalIP
                    description: Which of the worker's addresses to use.
                    enum:
                    - InternalIP
                    - ExternalIP
                    type: string
                  name:
                    maxLength: 253
                    minLength: 1
                    type: string
                  port:
                    description: For the agent's gRPC. Unset, it is 9500.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                required:
                - name
                type: object
            type: object
            x-kubernetes-validations:
            - message: set either nodeRef or external
              rule: has(self.nodeRef) != has(self.external)
            - fieldPath: .nodeRef.name
              message: cannot be changed
              rule: "(has(oldSelf.nodeRef) && has(oldSelf.nodeRef.name)) ? (has(self.nodeRef) && has(self.nodeRef.name)) && self.nodeRef.name == oldSelf.nodeRef.name : !(has(self.nodeRef) && has(self.nodeRef.name))"
            - fieldPath: .external
              message: cannot be changed
              rule: "(has(oldSelf.external)) ? (has(self.external)) && self.external == oldSelf.external : !(has(self.external))"
          status:
            properties:
              agentVersion:
                type: string
              capabilities:
                properties:
                  backends:
                    description: lvm-lv and zfs-zvol.
                    items:
                      type: string
                    type: array
                  protocols:
                    description: nvmeof-tcp.
                    items:
                      type: string
                    type: array
                type: object
              conditions:
                description: NodeExists, AgentConnected, ExportsReady and Ready.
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
              discoveredPools:
                description: Those of its configured pools that the agent has found.
                items:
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
                    name:
                      type: string
                    parentDataset:
                      description: The dataset of a ZFS pool in which the agent makes volumes.
                      type: string
                    thinPool:
                      description: The thin pool of a volume group in which it does.
                      type: string
                    total:
                      description: For a volume group with a thin pool, these two are the thin pool's.
                      x-kubernetes-int-or-string: true
                    type:
                      description: lvm or zfs.
                      type: string
                  required:
                  - name
                  - type
                  type: object
                type: array
              resolvedAddress:
                description: IP:PORT of the agent. New volumes are exported on that IP.
                type: string
            type: object
        required:
        - spec
        title: PillarAgent
        type: object
    served: true
    storage: true
    subresources:
      status: {}
