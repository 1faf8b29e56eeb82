# Written by `python -m rota_operator.api`. Edit the models, not this file.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gputypes.rota.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: rota.dev
  scope: Cluster
  names:
    kind: GPUType
    plural: gputypes
    singular: gputype
    categories:
    - rota
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {}
    additionalPrinterColumns:
    - name: Memory-MiB
      jsonPath: .spec.memoryMiB
      type: number
      priority: 0
    - name: Price
      jsonPath: .spec.pricePerHour
      type: number
      priority: 0
    - name: Age
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        description: 'Names or describes a kind of GPU. It is optional: without it, types come from node labels.'
        properties:
          metadata:
            type: object
          spec:
            properties:
              nodeSelector:
                additionalProperties:
                  type: string
                description: Nodes with these labels have this type. Without it, the object describes the types that its
                  name matches.
                maxProperties: 32
                type: object
              memoryMiB:
                maximum: 1000000000000000
                minimum: 0
                type: number
                description: Of one GPU. The default is the node label `nvidia.com/gpu.memory`.
              pricePerHour:
                maximum: 1000000000000000
                minimum: 0
                type: number
                description: Of one GPU, in any one currency.
              intraNodeGbps:
                maximum: 1000000
                minimum: 0.001
                type: number
                description: Gigabytes a second between the GPUs of one node.
                x-kubernetes-validations:
                - rule: self >= 0.001
                  message: must be at least 0.001
              interNodeGbps:
                maximum: 1000000
                minimum: 0.001
                type: number
                description: Gigabytes a second between nodes.
                x-kubernetes-validations:
                - rule: self >= 0.001
                  message: must be at least 0.001
              hostGbps:
                maximum: 1000000
                minimum: 0.001
                type: number
                description: Gigabytes a second between a GPU and host memory.
                x-kubernetes-validations:
                - rule: self >= 0.001
                  message: must be at least 0.001
            type: object
        required:
        - spec
        type: object
