# A short run of BERT-Base, 256 x 128 tokens a step, bf16. It can't be stopped, and takes only H100s.
apiVersion: rota.dev/v1alpha1
kind: TrainingJob
metadata:
  name: bert
spec:
  gpus: {min: 4, max: 4}
  gpuTypes: [H100]
  steps: 250
  throughput:
    - {gpuType: H100, gpus: 1, stepsPerSecond: 9.71}  # Measured. The other row is assumed.
    - {gpuType: H100, gpus: 4, stepsPerSecond: 24}
  template:
    spec:
      containers:
        - name: train
          image: registry.example/bert:1
          command: [torchrun, train.py]
