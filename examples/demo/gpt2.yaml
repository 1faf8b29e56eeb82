# GPT-2 small, 64 x 512 tokens a step, bf16. It is bound by arithmetic, so a faster GPU pays in full.
apiVersion: rota.dev/v1alpha1
kind: TrainingJob
metadata:
  name: gpt2
spec:
  gpus: {min: 2, max: 8}
  resumable: true
  steps: 6000
  throughput:
    - {gpuType: H100, gpus: 1, stepsPerSecond: 4.23}  # Measured. The other rows are assumed.
    - {gpuType: H100, gpus: 4, stepsPerSecond: 14.2}
    - {gpuType: H100, gpus: 8, stepsPerSecond: 27}
    - {gpuType: A100, gpus: 4, stepsPerSecond: 6.3}
    - {gpuType: V100, gpus: 4, stepsPerSecond: 2.2}
  template:
    spec:
      containers:
        - name: train
          image: registry.example/gpt2:1
          command: [torchrun, train.py]
