# The least that a TrainingJob needs: a pod template. This one gets one GPU, of any type.
apiVersion: rota.dev/v1alpha1
kind: TrainingJob
metadata:
  name: minimal
spec:
  template:
    spec:
      containers:
        - name: train
          image: registry.example/train:1
          command: [python, train.py]
          resources:
            limits: {nvidia.com/gpu: 1}
