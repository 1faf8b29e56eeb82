# Input for `rota plan`, which needs no cluster.
nodes:
  - {name: n0, gpuType: A100, gpus: 8}
  - {name: n1, gpuType: V100, gpus: 4}
jobs:
  - name: team/bert
    gpus: {min: 2, max: 8}
    resumable: true
    stepsRemaining: 50000
    throughput:
      - {gpuType: A100, gpus: 2, stepsPerSecond: 6.1}
      - {gpuType: V100, gpus: 2, stepsPerSecond: 2.4}
  - name: team/resnet
    gpus: {min: 4}
    stepsRemaining: 80000
    throughput:
      - {gpuType: A100, gpus: 4, stepsPerSecond: 21}
      - {gpuType: V100, gpus: 4, stepsPerSecond: 18}
  - name: team/too-large
    gpus: {min: 16}
