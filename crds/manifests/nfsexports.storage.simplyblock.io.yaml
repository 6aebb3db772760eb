# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nfsexports.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: NFSExport
    plural: nfsexports
    singular: nfsexport
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.mdsNodeName
      name: Server
      type: string
    - jsonPath: .status.serviceAddress
      name: Address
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
        description: A volume whose filesystem one worker serves to the others over NFS.
        properties:
          spec:
            properties:
              encrypted:
                default: false
                description: "A note: a new volume reads as zeros whether or not it is encrypted."
                type: boolean
              exportPath:
                description: Where its server mounts it, in a mount namespace of its own.
                maxLength: 253
                pattern: ^/var/lib/simplyblock/exports/[A-Za-z0-9._-]+$
                type: string
              filesystem:
                description: >-
                  For a blank volume. Unset, it is whichever the volume has, or else xfs, the
                  only one with layouts.
                enum:
                - xfs
                - ext4
                type: string
              layouts:
                default: false
                description: >-
                  Lets clients write straight to the volume. Linux then loses what they have not
                  yet told a server that stops.
                type: boolean
              mkfsOptions:
                description: The arguments for mkfs, separated by spaces.
                maxLength: 1024
                type: string
              sizeBytes:
                description: >-
                  The size that the volume was last given. A change has the server grow the
                  filesystem.
                format: int64
                minimum: 0.0
                type: integer
              volumeRef:
                description: The volume's CSI handle.
                maxLength: 253
                pattern: >-
                  ^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}:[^:]+:[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$
                type: string
              workers:
                additionalProperties:
                  type: boolean
                description: >-
                  The workers that it is attached to. It is served while there is one. Unset, it
                  is served to all, always.
                type: object
            required:
            - exportPath
            - volumeRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .volumeRef
              message: cannot be changed
              rule: "(has(oldSelf.volumeRef)) ? (has(self.volumeRef)) && self.volumeRef == oldSelf.volumeRef : !(has(self.volumeRef))"
            - fieldPath: .exportPath
              message: cannot be changed
              rule: "(has(oldSelf.exportPath)) ? (has(self.exportPath)) && self.exportPath == oldSelf.exportPath : !(has(self.exportPath))"
            - fieldPath: .encrypted
              message: cannot be changed
              rule: "(has(oldSelf.encrypted)) ? (has(self.encrypted)) && self.encrypted == oldSelf.encrypted : !(has(self.encrypted))"
          status:
            properties:
              allowedClients:
                description: The addresses that the server accepts.
                items:
                  type: string
                type: array
              fencing:
                description: >-
                  The NQN of the last server, until the volume's head has confirmed that it is
                  shut out.
                type: string
              lastFailedNodeName:
                description: >-
                  The worker that was last given up, which is chosen again only if there is no
                  other.
                type: string
              mdsNodeIP:
                description: That worker's address, to which the Service leads.
                type: string
              mdsNodeName:
                description: The worker that serves it.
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
                - Pending
                - Assembling
                - Ready
                - Degraded
                type: string
              phaseDeadline:
                description: When its server is given up and fenced.
                format: date-time
                type: string
              port:
                description: >-
                  The port there. No other export has it, so a stale route cannot lead to another
                  filesystem.
                format: int32
                maximum: 65535.0
                minimum: 0.0
                type: integer
              serviceAddress:
                description: The address that clients mount. It never changes.
                type: string
              servingSince:
                description: When its nfsd last started.
                format: date-time
                type: string
              sizeBytes:
                description: The size in the spec to which the filesystem has been grown.
                format: int64
                minimum: 0.0
                type: integer
              tenure:
                default: 0
                description: >-
                  Rises with each server, which connects to the volume under an NQN that has this
                  number.
                format: int64
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: NFSExport
        type: object
    served: true
    storage: true
    subresources:
      status: {}
