# Generated from crds/src by `make manifests`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: storageclusterops.storage.simplyblock.io
spec:
  group: storage.simplyblock.io
  names:
    kind: StorageClusterOps
    plural: storageclusterops
    shortNames:
    - scops
    singular: storageclusterops
    categories:
    - varve
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterRef
      name: Cluster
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
        description: One action on a StorageCluster.
        properties:
          spec:
            properties:
              abort:
                default: false
                description: Calls it off, in a step that can be undone. No other field can be changed.
                type: boolean
              action:
                enum:
                - Activate
                - Expand
                - Shutdown
                - Start
                - Restart
                - RollingRestart
                - CancelTask
                type: string
              cancelTask:
                properties:
                  taskID:
                    description: An id from the cluster's status.tasks, in quotes.
                    maxLength: 19
                    pattern: ^[0-9]+$
                    type: string
                required:
                - taskID
                type: object
              clusterRef:
                description: The StorageCluster, in the same namespace.
                maxLength: 63
                minLength: 1
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                type: string
              rollingRestart:
                properties:
                  refreshSNodeAPI:
                    description: >-
                      Replaces each node's pod while the node is down, so that its image is pulled
                      again.
                    type: boolean
                type: object
            required:
            - action
            - clusterRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: cannot be changed
              rule: "(has(oldSelf.clusterRef)) ? (has(self.clusterRef)) && self.clusterRef == oldSelf.clusterRef : !(has(self.clusterRef))"
            - fieldPath: .action
              message: cannot be changed
              rule: "(has(oldSelf.action)) ? (has(self.action)) && self.action == oldSelf.action : !(has(self.action))"
            - fieldPath: .cancelTask
              message: cannot be changed
              rule: "(has(oldSelf.cancelTask)) ? (has(self.cancelTask)) && self.cancelTask == oldSelf.cancelTask : !(has(self.cancelTask))"
            - fieldPath: .rollingRestart
              message: cannot be changed
              rule: "(has(oldSelf.rollingRestart)) ? (has(self.rollingRestart)) && self.rollingRestart == oldSelf.rollingRestart : !(has(self.rollingRestart))"
            - fieldPath: .cancelTask
              message: is required
              rule: self.action != 'CancelTask' || has(self.cancelTask)
          status:
            properties:
              completedAt:
                format: date-time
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
              rollingRestart:
                properties:
                  nodeIndex:
                    description: How many of them are behind it.
                    format: int64
                    minimum: 0.0
                    type: integer
                  nodes:
                    description: >-
                      The ids of the nodes, in the order in which they restart. It is fixed at the
                      start.
                    items:
                      type: string
                    type: array
                  skipped:
                    description: Those that were being removed, or were shut down, when their turn came.
                    items:
                      type: string
                    type: array
                required:
                - nodeIndex
                - nodes
                type: object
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
            type: object
        required:
        - spec
        title: StorageClusterOps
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
