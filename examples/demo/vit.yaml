# ViT-Base, 256 images a step, bf16. On four GPUs it is taken to wait for its images, so H100s gain little.
apiVersion: rota.dev/v1alpha1
kind: TrainingJob
metadata:
  name: vit
spec:
  gpus: {min: 1, max: 4}
  resumable: true
  steps: 9000
  throughput:
    - {gpuType: H100, gpus: 1, stepsPerSecond: 9.66}  # Measured. The other rows are assumed.
    - {gpuType: H100, gpus: 4, stepsPerSecond: 19}
    - {gpuType: A100, gpus: 1, stepsPerSecond: 4.7}
    - {gpuType: A100, gpus: 4, stepsPerSecond: 17}
    - {gpuType: V100, gpus: 4, stepsPerSecond: 5.5}
  template:
    spec:
      containers:
        - name: train
          image: registry.example/vit:1
          command: [torchrun, train.py]
