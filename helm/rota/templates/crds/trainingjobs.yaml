# Written by `python -m rota_operator.api`. Edit the models, not this file.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingjobs.rota.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: rota.dev
  scope: Namespaced
  names:
    kind: TrainingJob
    plural: trainingjobs
    singular: trainingjob
    categories:
    - rota
    shortNames:
    - tj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: GPU-Type
      jsonPath: .status.assignment.gpuType
      type: string
      priority: 0
    - name: GPUs
      jsonPath: .status.assignment.gpus
      type: integer
      priority: 0
    - name: Done%
      jsonPath: .status.progress.percent
      type: integer
      priority: 0
    - name: Attempt
      jsonPath: .status.attempt
      type: integer
      priority: 0
    - name: Reason
      jsonPath: .status.reason
      type: string
      priority: 0
    - name: Queue
      jsonPath: .status.queue
      type: string
      priority: 1
    - name: Retries
      jsonPath: .status.retries
      type: integer
      priority: 1
    - name: Message
      jsonPath: .status.message
      type: string
      priority: 1
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        description: A gang of training pods, for which rota chooses the GPU type, the count and the execution plan.
        properties:
          metadata:
            type: object
          spec:
            properties:
              template:
                description: An ordinary pod template. Edits apply at the next attempt.
                properties:
                  metadata:
                    properties:
                      labels:
                        additionalProperties:
                          type: string
                        maxProperties: 256
                        type: object
                        x-kubernetes-validations:
                        - message: keys under rota.dev/ are set by rota
                          rule: self.all(key, !key.startsWith('rota.dev/'))
                      annotations:
                        additionalProperties:
                          type: string
                        maxProperties: 256
                        type: object
                        x-kubernetes-validations:
                        - message: keys under rota.dev/ are set by rota
                          rule: self.all(key, !key.startsWith('rota.dev/'))
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    properties:
                      containers:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 64
                        minItems: 1
                        type: array
                      nodeName:
                        type: string
                    required:
                    - containers
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - message: 'rota chooses the nodes: use nodeSelector, not nodeName'
                      rule: '!has(self.nodeName)'
                required:
                - spec
                type: object
              gpus:
                properties:
                  min:
                    maximum: 65536
                    minimum: 1
                    type: integer
                    description: The fewest GPUs. The default is the smallest of `sizes`, else `perWorker`, else 1.
                  max:
                    maximum: 65536
                    minimum: 1
                    type: integer
                    description: The most GPUs. The default is the largest of `sizes`, else `min`.
                  sizes:
                    items:
                      maximum: 65536
                      minimum: 1
                      type: integer
                    maxItems: 256
                    minItems: 1
                    type: array
                    description: The only GPU counts allowed. The default is min, max and the powers of two between.
                  perWorker:
                    maximum: 65536
                    minimum: 1
                    type: integer
                    description: GPUs of each pod. By default rota chooses.
                type: object
                x-kubernetes-validations:
                - message: max must be at least min
                  rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                - message: sizes must lie between min and max
                  rule: '!has(self.sizes) || self.sizes.all(n, (!has(self.min) || n >= self.min) && (!has(self.max) ||
                    n <= self.max))'
                - message: perWorker must divide every size
                  rule: '!has(self.perWorker) || (has(self.sizes) ? self.sizes.all(n, n % self.perWorker == 0) : (!has(self.min)
                    || self.min % self.perWorker == 0) && (!has(self.max) || self.max % self.perWorker == 0))'
                description: How many GPUs the job can use. rota picks the size and the shape, with one pod a node.
              workers:
                maximum: 4096
                minimum: 1
                type: integer
                description: 'Instead of `gpus`: exactly this many copies of the template, which may ask for no GPU. The
                  default is 1.'
              resumable:
                default: false
                description: The script saves on SIGTERM and resumes by itself. rota stops, moves or resizes no other
                  job.
                type: boolean
              steps:
                maximum: 1000000000000000
                minimum: 1
                type: integer
                description: Optimiser steps in all, if known.
              throughput:
                description: Known speeds. Other sizes and types are estimated, then measured.
                items:
                  properties:
                    gpuType:
                      description: 'A GPU type, or some words of its name: `A100` matches `NVIDIA-A100-SXM4-80GB`.'
                      maxLength: 253
                      minLength: 1
                      type: string
                    gpus:
                      description: The whole job's GPUs.
                      maximum: 65536
                      minimum: 1
                      type: integer
                    plan:
                      description: The execution plan, for jobs that have `plans`.
                      properties:
                        data:
                          default: 1
                          description: The data-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        tensor:
                          default: 1
                          description: The tensor-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        pipeline:
                          default: 1
                          description: The number of pipeline stages.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        accumulation:
                          default: 1
                          description: Micro-batches a step.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        checkpointing:
                          default: false
                          description: Activations are recomputed.
                          type: boolean
                        zero:
                          default: 0
                          description: The ZeRO stage.
                          enum:
                          - 0
                          - 2
                          - 3
                          type: integer
                        offload:
                          default: false
                          description: Optimiser state is kept in host memory.
                          type: boolean
                      type: object
                    stepsPerSecond:
                      description: Optimiser steps a second of the whole job. 0 means that it can't run so.
                      maximum: 1000000000
                      minimum: 0
                      type: number
                    nodes:
                      maximum: 65536
                      minimum: 1
                      type: integer
                      description: How many nodes the GPUs are on. The default is as few as they fit on.
                    cpusPerGpu:
                      maximum: 1000000000000000
                      minimum: 0
                      type: number
                      description: CPU cores for each GPU, where the speed depends on them.
                  required:
                  - gpuType
                  - gpus
                  - stepsPerSecond
                  type: object
                maxItems: 512
                type: array
              gpuTypes:
                description: The only GPU types allowed. The default is any.
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 64
                type: array
              gpuMemoryMiB:
                maximum: 1000000000000000
                minimum: 0
                type: number
                description: What one process needs of a GPU. Smaller GPUs are ruled out.
              queue:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: The default is the Queue that lists the namespace, else the one named `default`.
              priority:
                default: 0
                description: Higher goes first, among the jobs of one queue.
                maximum: 2147483647
                minimum: -2147483648
                type: integer
              weight:
                default: 1.0
                description: The job's share, against others of its queue.
                maximum: 1000000
                minimum: 0.001
                type: number
                x-kubernetes-validations:
                - rule: self >= 0.001
                  message: must be at least 0.001
              class:
                enum:
                - Standard
                - Guaranteed
                - Opportunistic
                type: string
                default: Standard
                description: Guaranteed jobs are promised the speed of `requested`. Opportunistic ones use only GPUs that
                  nobody wants.
              requested:
                properties:
                  gpuType:
                    description: 'A GPU type, or some words of its name: `A100` matches `NVIDIA-A100-SXM4-80GB`.'
                    maxLength: 253
                    minLength: 1
                    type: string
                  gpus:
                    description: The whole job's GPUs.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  plan:
                    description: The execution plan, for jobs that have `plans`.
                    properties:
                      data:
                        default: 1
                        description: The data-parallel degree.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      tensor:
                        default: 1
                        description: The tensor-parallel degree.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: The number of pipeline stages.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      accumulation:
                        default: 1
                        description: Micro-batches a step.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      checkpointing:
                        default: false
                        description: Activations are recomputed.
                        type: boolean
                      zero:
                        default: 0
                        description: The ZeRO stage.
                        enum:
                        - 0
                        - 2
                        - 3
                        type: integer
                      offload:
                        default: false
                        description: Optimiser state is kept in host memory.
                        type: boolean
                    type: object
                required:
                - gpuType
                - gpus
                type: object
                description: What a Guaranteed job is promised the speed of. The default is `gpus.min` of its first GPU
                  type.
              deadline:
                format: date-time
                type: string
                description: When the job should be done, for the `cost` policy. Missing it stops nothing.
              suspend:
                default: false
                description: Stops the workers and gives up the GPUs until it is unset.
                type: boolean
              backoffLimit:
                default: 6
                description: Failed attempts that are retried. Stops that rota ordered never count.
                maximum: 1000000
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                maximum: 1000000000
                minimum: 1
                type: integer
                description: The job fails this long after it first started. A suspend resets the clock.
              startTimeoutSeconds:
                maximum: 86400
                minimum: 1
                type: integer
                description: How long the pods may take to be all running, images and init containers included. The admin
                  sets the default.
              ttlSecondsAfterFinished:
                maximum: 1000000000
                minimum: 0
                type: integer
                description: The job and its pods are deleted this long after it ends.
              checkpointDir:
                maxLength: 4096
                minLength: 1
                type: string
                description: Passed to workers as ROTA_CHECKPOINT_DIR. Put it on a volume that all nodes can mount.
              profile:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: The ThroughputProfile shared by jobs that run alike. By default the job has its own.
              model:
                properties:
                  parameters:
                    description: The number of parameters.
                    maximum: 100000000000000
                    minimum: 1
                    type: integer
                  layers:
                    description: The number of transformer blocks.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  hidden:
                    description: The hidden size.
                    maximum: 1048576
                    minimum: 1
                    type: integer
                  sequence:
                    description: Tokens a sample.
                    maximum: 16777216
                    minimum: 1
                    type: integer
                  globalBatch:
                    description: Samples an optimiser step.
                    maximum: 16777216
                    minimum: 1
                    type: integer
                  kvHeads:
                    maximum: 65536
                    minimum: 1
                    type: integer
                    description: Key-value heads. A tensor-parallel degree must divide them.
                required:
                - parameters
                - layers
                - hidden
                - sequence
                - globalBatch
                type: object
                description: The transformer being trained, from which rota models speed and memory.
              plans:
                description: What the script supports beyond plain data parallelism. rota chooses among these.
                items:
                  description: What a job's execution plans may use, beyond plain data parallelism.
                  enum:
                  - accumulation
                  - checkpointing
                  - zero2
                  - zero3
                  - offload
                  - tensor
                  - pipeline
                  type: string
                maxItems: 16
                type: array
              configurations:
                description: The only combinations of type, size and plan allowed, within `gpus`. They are trusted to
                  fit in memory.
                items:
                  properties:
                    gpuType:
                      description: 'A GPU type, or some words of its name: `A100` matches `NVIDIA-A100-SXM4-80GB`.'
                      maxLength: 253
                      minLength: 1
                      type: string
                    gpus:
                      description: The whole job's GPUs.
                      maximum: 65536
                      minimum: 1
                      type: integer
                    plan:
                      description: The execution plan, for jobs that have `plans`.
                      properties:
                        data:
                          default: 1
                          description: The data-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        tensor:
                          default: 1
                          description: The tensor-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        pipeline:
                          default: 1
                          description: The number of pipeline stages.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        accumulation:
                          default: 1
                          description: Micro-batches a step.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        checkpointing:
                          default: false
                          description: Activations are recomputed.
                          type: boolean
                        zero:
                          default: 0
                          description: The ZeRO stage.
                          enum:
                          - 0
                          - 2
                          - 3
                          type: integer
                        offload:
                          default: false
                          description: Optimiser state is kept in host memory.
                          type: boolean
                      type: object
                  required:
                  - gpuType
                  - gpus
                  type: object
                maxItems: 256
                type: array
              liveResize:
                default: false
                description: The workers survive a resize, as those of a data-parallel job on rota's runtime do.
                type: boolean
              mixedGpuTypes:
                default: false
                description: One attempt may span GPU types. That pays most if the script balances its batch over them.
                type: boolean
              probe:
                default: false
                description: Measure the script's GPU memory before it starts, in a pod without a GPU.
                type: boolean
              sharing:
                properties:
                  compute:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The part of a GPU's time that the job keeps busy when alone.
                  speeds:
                    description: Speeds beside other jobs, where known.
                    items:
                      properties:
                        gpuType:
                          description: The type of the shared GPU.
                          maxLength: 253
                          minLength: 1
                          type: string
                        partners:
                          description: The profiles of the other jobs on it.
                          items:
                            maxLength: 253
                            minLength: 1
                            type: string
                          maxItems: 16
                          type: array
                        fraction:
                          description: The speed beside them, as a fraction of the speed alone.
                          maximum: 2
                          minimum: 0
                          type: number
                      required:
                      - gpuType
                      - partners
                      - fraction
                      type: object
                    maxItems: 64
                    type: array
                type: object
                description: Lets a one-GPU job share its GPU with jobs of its namespace, once its memory is known.
            required:
            - template
            type: object
            x-kubernetes-validations:
            - message: set gpus or workers, not both
              rule: '!has(self.gpus) || !has(self.workers)'
            - message: 'more than one size in gpus needs resumable: true'
              rule: 'self.resumable || !has(self.gpus) || (has(self.gpus.sizes) ? size(self.gpus.sizes) == 1 : !has(self.gpus.max)
                || self.gpus.max == (has(self.gpus.min) ? self.gpus.min : has(self.gpus.perWorker) ? self.gpus.perWorker
                : 1))'
            - message: 'class Opportunistic needs resumable: true'
              rule: self.resumable || self.class != 'Opportunistic'
            - message: 'liveResize needs resumable: true'
              rule: self.resumable || !self.liveResize
            - message: plans needs model
              rule: '!has(self.plans) || size(self.plans) == 0 || has(self.model)'
            - message: requested needs class Guaranteed
              rule: '!has(self.requested) || self.class == ''Guaranteed'''
          status:
            properties:
              phase:
                enum:
                - Waiting
                - Starting
                - Running
                - Stopping
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Where the job stands.
              reason:
                description: Why, in one word.
                type: string
              message:
                description: Why, in words.
                maxLength: 2048
                type: string
              conditions:
                description: Admitted (it has an assignment), Running, Succeeded, Failed and Suspended.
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
              observedGeneration:
                description: The generation of the spec that this status is about.
                type: integer
              queue:
                type: string
                description: The Queue that the job is counted in.
              attempt:
                description: The number of the latest attempt, from 1. Pods of any other are removed.
                minimum: 0
                type: integer
              assignment:
                properties:
                  gpuType:
                    description: The GPU type, or `mixed`.
                    type: string
                  gpus:
                    description: The GPUs of all workers.
                    maximum: 65536
                    minimum: 0
                    type: integer
                  workers:
                    description: One for each pod, by rank.
                    items:
                      properties:
                        node:
                          description: The node that the pod is pinned to.
                          maxLength: 253
                          minLength: 1
                          type: string
                        gpuType:
                          description: That node's GPU type.
                          type: string
                        gpus:
                          description: The pod's GPUs.
                          maximum: 65536
                          minimum: 0
                          type: integer
                        device:
                          type: string
                          description: The GPU that it shares with other jobs, if it does.
                      required:
                      - node
                      - gpuType
                      - gpus
                      type: object
                    type: array
                  plan:
                    description: The execution plan, for jobs that have `plans`.
                    properties:
                      data:
                        description: The data-parallel degree.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      tensor:
                        description: The tensor-parallel degree.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      pipeline:
                        description: The number of pipeline stages.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      accumulation:
                        description: Micro-batches a step.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      checkpointing:
                        description: Activations are recomputed.
                        type: boolean
                      zero:
                        description: The ZeRO stage.
                        enum:
                        - 0
                        - 2
                        - 3
                        type: integer
                      offload:
                        description: Optimiser state is kept in host memory.
                        type: boolean
                    type: object
                  perGpu:
                    additionalProperties:
                      maximum: 1000000000000000
                      minimum: 0
                      type: number
                    type: object
                    description: CPU cores and bytes of memory for each GPU, where the plan needs more than the template
                      asks for.
                  stepsPerSecond:
                    maximum: 1000000000000000
                    minimum: 0
                    type: number
                    description: The speed that the planner expects.
                  cause:
                    description: '`Policy`, `Starvation`, `Reclaim` or `Profiling`.'
                    type: string
                required:
                - gpuType
                - gpus
                - workers
                type: object
                description: Where and how that attempt runs. It is written before the pods are made, and cleared before
                  they are stopped.
              assignedAt:
                format: date-time
                type: string
                description: When the attempt got its assignment.
              launchedAt:
                format: date-time
                type: string
                description: When its pods had all been made.
              runningSince:
                format: date-time
                type: string
                description: When they all ran.
              finishedWorkers:
                description: The ranks that have exited 0 undisturbed.
                items:
                  type: integer
                type: array
              live:
                description: The memberships of an attempt that resizes live.
                properties:
                  generation:
                    description: Of the spec that the attempt began with.
                    type: integer
                  ranks:
                    description: The pod of each of `assignment.workers`.
                    items:
                      type: integer
                    type: array
                  nextRank:
                    description: The next newcomer's.
                    type: integer
                  made:
                    description: Pods below this number have been seen.
                    type: integer
                  number:
                    description: The latest membership.
                    type: integer
                  listed:
                    description: Its pods.
                    items:
                      type: integer
                    type: array
                  accumulation:
                    description: Its micro-batches a step.
                    type: integer
                  confirmed:
                    description: The latest membership that the workers reported in force.
                    type: integer
                  members:
                    description: Its pods.
                    items:
                      type: integer
                    type: array
                  involved:
                    description: Those, and every pod listed since. Any of them may be training, so none is deleted.
                    items:
                      type: integer
                    type: array
                  changedAt:
                    description: When the assignment last changed, or a membership was confirmed.
                    format: date-time
                    type: string
                  resizedAt:
                    format: date-time
                    type: string
                    description: When the assignment last changed. `gpuSeconds` and `estimatedSteps` count up to then.
                required:
                - generation
                - ranks
                - nextRank
                - changedAt
                type: object
              startTime:
                format: date-time
                type: string
                description: When the job first had pods, since it was last suspended.
              completionTime:
                format: date-time
                type: string
                description: When the job succeeded or failed.
              history:
                description: The latest attempts that ended, oldest first. The latest failure is always kept.
                items:
                  properties:
                    attempt:
                      description: Its number.
                      type: integer
                    gpuType:
                      description: The GPU type that it had.
                      type: string
                    gpus:
                      description: The GPUs that it had.
                      maximum: 65536
                      minimum: 0
                      type: integer
                    plan:
                      description: The execution plan that it had.
                      properties:
                        data:
                          description: The data-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        tensor:
                          description: The tensor-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        pipeline:
                          description: The number of pipeline stages.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        accumulation:
                          description: Micro-batches a step.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        checkpointing:
                          description: Activations are recomputed.
                          type: boolean
                        zero:
                          description: The ZeRO stage.
                          enum:
                          - 0
                          - 2
                          - 3
                          type: integer
                        offload:
                          description: Optimiser state is kept in host memory.
                          type: boolean
                      type: object
                    startedAt:
                      format: date-time
                      type: string
                      description: When all its workers ran, if they did.
                    endedAt:
                      description: When rota ended it, or saw it end.
                      format: date-time
                      type: string
                    reason:
                      description: Why it ended, in one word.
                      type: string
                    message:
                      description: Why it ended.
                      maxLength: 2048
                      type: string
                    counted:
                      description: It counts against `backoffLimit`.
                      type: boolean
                    worker:
                      type: string
                      description: The pod that failed first.
                    node:
                      type: string
                      description: That pod's node.
                    exitCode:
                      type: integer
                      description: That pod's exit code.
                    log:
                      maxLength: 4096
                      type: string
                      description: That pod's last log lines.
                  required:
                  - attempt
                  - gpuType
                  - gpus
                  - endedAt
                  - reason
                  type: object
                maxItems: 10
                type: array
              retries:
                description: Failed attempts that count against `backoffLimit`.
                minimum: 0
                type: integer
              setbacks:
                description: Failures and refusals in a row. Each doubles the pause before the next attempt.
                minimum: 0
                type: integer
              retryAt:
                format: date-time
                type: string
                description: When that pause ends.
              refusal:
                maxLength: 2048
                type: string
                description: What the API server said when it last refused a worker.
              avoidedNodes:
                additionalProperties:
                  format: date-time
                  type: string
                description: Nodes where a worker could not start, and until when they are avoided.
                type: object
              addedResources:
                additionalProperties:
                  maximum: 1000000000000000
                  minimum: 0
                  type: number
                description: What admission (LimitRanges, webhooks, runtime classes) adds to the requests of each pod.
                type: object
              outOfMemory:
                description: Configurations that ran out of GPU memory. They are not chosen again unless the spec's workload
                  changes.
                items:
                  properties:
                    gpuType:
                      description: 'A GPU type, or some words of its name: `A100` matches `NVIDIA-A100-SXM4-80GB`.'
                      maxLength: 253
                      minLength: 1
                      type: string
                    gpus:
                      description: The whole job's GPUs.
                      maximum: 65536
                      minimum: 1
                      type: integer
                    plan:
                      description: The execution plan, for jobs that have `plans`.
                      properties:
                        data:
                          description: The data-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        tensor:
                          description: The tensor-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        pipeline:
                          description: The number of pipeline stages.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        accumulation:
                          description: Micro-batches a step.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        checkpointing:
                          description: Activations are recomputed.
                          type: boolean
                        zero:
                          description: The ZeRO stage.
                          enum:
                          - 0
                          - 2
                          - 3
                          type: integer
                        offload:
                          description: Optimiser state is kept in host memory.
                          type: boolean
                      type: object
                  required:
                  - gpuType
                  - gpus
                  type: object
                maxItems: 64
                type: array
              gpuMemoryMiB:
                maximum: 1000000000000000
                minimum: 0
                type: number
                description: 'What one process needs of a GPU: declared, measured or probed. On a shared GPU it is also
                  the limit.'
              probeError:
                maxLength: 2048
                type: string
                description: Why the memory probe failed. The job then gets whole GPUs.
              outgrewShare:
                description: It ran out of memory on a shared GPU, and gets a whole one until its template changes.
                type: boolean
              unbalanced:
                description: Its workers last reported that they do not balance their batch, so mixed GPUs go at the slowest
                  one's pace.
                type: boolean
              trialFailed:
                description: A profiling trial gave no speed in time, so it gets no more of them.
                type: boolean
              workloadDigest:
                type: string
                description: Identifies the template and model that `outOfMemory` is about.
              waitingSince:
                format: date-time
                type: string
                description: Since when the job has had no assignment.
              hold:
                properties:
                  gpuType:
                    description: The GPU type, or `mixed`.
                    type: string
                  gpus:
                    description: The GPUs of all workers.
                    maximum: 65536
                    minimum: 0
                    type: integer
                  workers:
                    description: One for each pod, by rank.
                    items:
                      properties:
                        node:
                          description: The node that the pod is pinned to.
                          maxLength: 253
                          minLength: 1
                          type: string
                        gpuType:
                          description: That node's GPU type.
                          type: string
                        gpus:
                          description: The pod's GPUs.
                          maximum: 65536
                          minimum: 0
                          type: integer
                        device:
                          type: string
                          description: The GPU that it shares with other jobs, if it does.
                      required:
                      - node
                      - gpuType
                      - gpus
                      type: object
                    type: array
                  plan:
                    description: The execution plan, for jobs that have `plans`.
                    properties:
                      data:
                        description: The data-parallel degree.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      tensor:
                        description: The tensor-parallel degree.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      pipeline:
                        description: The number of pipeline stages.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      accumulation:
                        description: Micro-batches a step.
                        maximum: 65536
                        minimum: 1
                        type: integer
                      checkpointing:
                        description: Activations are recomputed.
                        type: boolean
                      zero:
                        description: The ZeRO stage.
                        enum:
                        - 0
                        - 2
                        - 3
                        type: integer
                      offload:
                        description: Optimiser state is kept in host memory.
                        type: boolean
                    type: object
                  perGpu:
                    additionalProperties:
                      maximum: 1000000000000000
                      minimum: 0
                      type: number
                    type: object
                    description: CPU cores and bytes of memory for each GPU, where the plan needs more than the template
                      asks for.
                  stepsPerSecond:
                    maximum: 1000000000000000
                    minimum: 0
                    type: number
                    description: The speed that the planner expects.
                  cause:
                    description: '`Policy`, `Starvation`, `Reclaim` or `Profiling`.'
                    type: string
                required:
                - gpuType
                - gpus
                - workers
                type: object
                description: Room that is kept for the job because it has waited too long.
              heldSince:
                format: date-time
                type: string
                description: Since when.
              gpuSeconds:
                description: GPU time of the attempts that have ended.
                maximum: 1000000000000000
                minimum: 0
                type: number
              estimatedSteps:
                description: Their work at the expected speed, which stands in for `progress` if the job reports none.
                maximum: 1000000000000000
                minimum: 0
                type: number
              turn:
                properties:
                  shares:
                    additionalProperties:
                      maximum: 1
                      minimum: 0
                      type: number
                    description: The part of the time that the job is due on each GPU type.
                    type: object
                  deficits:
                    additionalProperties:
                      maximum: 1000000000000
                      minimum: -1000000000000
                      type: number
                    description: How far it is behind on each.
                    type: object
                  plannedAt:
                    description: When these were computed.
                    format: date-time
                    type: string
                required:
                - plannedAt
                type: object
                description: The job's standing under a time-sharing policy.
              progress:
                properties:
                  steps:
                    description: Optimiser steps done, over all attempts.
                    maximum: 1000000000000000
                    minimum: 0
                    type: number
                  totalSteps:
                    maximum: 1000000000000000
                    minimum: 0
                    type: number
                    description: '`spec.steps`, else what the workers report.'
                  percent:
                    maximum: 100
                    minimum: 0
                    type: integer
                    description: Of `totalSteps`.
                  stepsPerSecond:
                    maximum: 1000000000
                    minimum: 0
                    type: number
                    description: The measured speed of this attempt.
                  secondsLeft:
                    maximum: 1000000000000
                    minimum: 0
                    type: number
                    description: At that speed.
                  loss:
                    type: number
                    description: The latest loss that the workers reported.
                  observedAt:
                    description: When this was read.
                    format: date-time
                    type: string
                required:
                - steps
                - observedAt
                type: object
                description: What rank 0 last reported.
              stalls:
                description: What changes have cost this job.
                properties:
                  restart:
                    maximum: 1000000000000
                    minimum: 0
                    type: number
                    description: From stopping one attempt to the first step of the next.
                  grow:
                    maximum: 1000000000000
                    minimum: 0
                    type: number
                    description: Of a live resize that adds workers.
                  shrink:
                    maximum: 1000000000000
                    minimum: 0
                    type: number
                    description: Of a live resize that removes workers.
                type: object
              alternatives:
                description: The configurations that the planner weighed when the job last changed.
                items:
                  properties:
                    gpuType:
                      description: The GPU type.
                      type: string
                    gpus:
                      description: The GPU count.
                      type: integer
                    plan:
                      description: The execution plan.
                      properties:
                        data:
                          description: The data-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        tensor:
                          description: The tensor-parallel degree.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        pipeline:
                          description: The number of pipeline stages.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        accumulation:
                          description: Micro-batches a step.
                          maximum: 65536
                          minimum: 1
                          type: integer
                        checkpointing:
                          description: Activations are recomputed.
                          type: boolean
                        zero:
                          description: The ZeRO stage.
                          enum:
                          - 0
                          - 2
                          - 3
                          type: integer
                        offload:
                          description: Optimiser state is kept in host memory.
                          type: boolean
                      type: object
                    stepsPerSecond:
                      type: number
                      description: The expected speed.
                    secondsLeft:
                      type: number
                      description: The time that the remaining work would take.
                    cost:
                      type: number
                      description: What the remaining work would cost, at the GPUType's price.
                  required:
                  - gpuType
                  - gpus
                  type: object
                maxItems: 16
                type: array
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: the name is used as a label, so it may have at most 63 characters
          rule: size(self.metadata.name) <= 63
        - message: 'queue, class and resumable can''t change while the job has GPUs: suspend it first'
          rule: '!has(oldSelf.status) || !has(oldSelf.status.assignment) || (self.spec.class == oldSelf.spec.class &&
            self.spec.resumable == oldSelf.spec.resumable && has(self.spec.queue) == has(oldSelf.spec.queue) && (!has(self.spec.queue)
            || self.spec.queue == oldSelf.spec.queue))'
