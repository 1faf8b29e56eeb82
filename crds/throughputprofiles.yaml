# Written by `python -m rota_operator.api`. Edit the models, not this file.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: throughputprofiles.rota.dev
spec:
  group: rota.dev
  scope: Namespaced
  names:
    kind: ThroughputProfile
    plural: throughputprofiles
    singular: throughputprofile
    categories:
    - rota
    shortNames:
    - tp
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {}
    additionalPrinterColumns:
    - name: Restart-Seconds
      jsonPath: .spec.stalls.restart
      type: number
      priority: 0
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        description: What rota measured of the jobs that name it. It is all in `spec`, so that a copy or a backup keeps
          it.
        properties:
          metadata:
            type: object
          spec:
            properties:
              measured:
                description: The latest speed in each configuration, oldest first.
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
                maxItems: 256
                type: array
              mixes:
                description: The latest speed on each mix of GPU types, oldest first. Remove one to have it tried again.
                items:
                  properties:
                    gpus:
                      additionalProperties:
                        maximum: 65536
                        minimum: 1
                        type: integer
                      description: The job's GPUs, by type.
                      maxProperties: 256
                      type: object
                    stepsPerSecond:
                      description: Optimiser steps a second of the whole job.
                      maximum: 1000000000
                      minimum: 0
                      type: number
                  required:
                  - gpus
                  - stepsPerSecond
                  type: object
                maxItems: 32
                type: array
              stalls:
                description: What changes have cost these jobs.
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
              gpuMemoryMiB:
                maximum: 1000000000000000
                minimum: 0
                type: number
                description: What one process has been seen to take of a GPU, with a margin. It wins over the probe.
              memoryDigest:
                type: string
                description: Identifies the template that it was seen with.
              probe:
                properties:
                  digest:
                    type: string
                    description: Identifies the template that was probed.
                  reserveMiB:
                    maximum: 1000000000000000
                    minimum: 0
                    type: number
                    description: What one process needs of a GPU.
                  error:
                    maxLength: 2048
                    type: string
                    description: Why the script could not be followed.
                type: object
                description: The memory probe's result. Remove it to probe again.
              sharedSpeeds:
                description: Speeds beside other jobs on one GPU.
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
        type: object
