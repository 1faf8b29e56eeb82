# Written by `python -m rota_operator.api`. Edit the models, not this file.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.rota.dev
spec:
  group: rota.dev
  scope: Cluster
  names:
    kind: Queue
    plural: queues
    singular: queue
    categories:
    - rota
    shortNames:
    - rq
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Parent
      jsonPath: .spec.parent
      type: string
      priority: 0
    - name: Weight
      jsonPath: .spec.weight
      type: number
      priority: 0
    - name: GPUs
      jsonPath: .status.gpus
      type: integer
      priority: 0
    - name: Running
      jsonPath: .status.runningJobs
      type: integer
      priority: 0
    - name: Waiting
      jsonPath: .status.waitingJobs
      type: integer
      priority: 0
    - name: Ready
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      type: string
      priority: 0
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        description: A team's share of the cluster. With no Queue objects, all jobs share one queue without limits.
        properties:
          metadata:
            type: object
          spec:
            properties:
              parent:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: The queue whose share this one divides with its siblings.
              weight:
                default: 1.0
                description: Its share of spare GPUs, against its siblings.
                maximum: 1000000
                minimum: 0.001
                type: number
                x-kubernetes-validations:
                - rule: self >= 0.001
                  message: must be at least 0.001
              guarantee:
                additionalProperties:
                  maximum: 65536
                  minimum: 0
                  type: integer
                description: GPUs, by type, that it can always get. Resumable jobs of other queues borrow them while it
                  does not.
                maxProperties: 64
                type: object
              limit:
                additionalProperties:
                  maximum: 65536
                  minimum: 0
                  type: integer
                description: The most GPUs, by type, that it and its descendants may use.
                maxProperties: 64
                type: object
              namespaces:
                items:
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                  type: string
                maxItems: 1024
                type: array
                description: The only namespaces that may use it or its descendants. The default is all.
              policy:
                enum:
                - completion-time
                - max-min-fairness
                - finish-time-fairness
                - makespan
                - fifo
                - shortest-job-first
                - throughput
                - cost
                type: string
                description: The policy among its jobs. The default is the parent's, then the cluster's.
            type: object
            x-kubernetes-validations:
            - message: a guarantee can't be above the limit
              rule: '!has(self.guarantee) || !has(self.limit) || self.guarantee.all(t, !(t in self.limit) || self.guarantee[t]
                <= self.limit[t])'
          status:
            properties:
              conditions:
                description: Ready (its chain of parents is sound) and OverLimit.
                items:
                  properties:
                    type:
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      type: string
                    message:
                      maxLength: 2048
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              gpus:
                description: GPUs in use by its jobs and its descendants'.
                type: integer
              used:
                additionalProperties:
                  type: integer
                description: The same, by type.
                type: object
              entitled:
                additionalProperties:
                  type: integer
                description: Its share of each type, given what all queues now ask for.
                type: object
              runningJobs:
                description: Its own jobs that have an assignment.
                type: integer
              waitingJobs:
                description: Its own jobs that wait for one.
                type: integer
              gpuSeconds:
                description: GPU time that its own jobs have had.
                maximum: 1000000000000000
                minimum: 0
                type: number
              recentGpuSeconds:
                description: The same, with older use counting for less. Fair shares are based on it.
                maximum: 1000000000000000
                minimum: 0
                type: number
              countedAt:
                format: date-time
                type: string
                description: Up to when GPU time is counted.
            type: object
        type: object
