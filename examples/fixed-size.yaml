# A script that can't resume: rota chooses its GPU type and nodes, and then never stops it.
apiVersion: rota.dev/v1alpha1
kind: TrainingJob
metadata:
  name: fixed-size
spec:
  workers: 2
  gpuTypes: [H100, A100]
  template:
    spec:
      containers:
        - name: train
          image: registry.example/train:1
          command: [torchrun, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
            requests: {cpu: "16", memory: 64Gi}
