# ResNet-18 on CIFAR, 256 images a step, fp32. Launching kernels takes most of a step, so an old GPU nearly keeps up.
apiVersion: rota.dev/v1alpha1
kind: TrainingJob
metadata:
  name: resnet
spec:
  gpus: {min: 1, max: 1}
  steps: 20000
  throughput:
    - {gpuType: H100, gpus: 1, stepsPerSecond: 72.8}  # Measured. The other rows are assumed.
    - {gpuType: A100, gpus: 1, stepsPerSecond: 70}
    - {gpuType: V100, gpus: 1, stepsPerSecond: 62}
  template:
    spec:
      containers:
        - name: train
          image: registry.example/resnet:1
          command: [torchrun, train.py]
