# A script that saves on SIGTERM and resumes: rota chooses its GPU type and count, and changes them as the cluster does.
apiVersion: rota.dev/v1alpha1
kind: TrainingJob
metadata:
  name: elastic
spec:
  gpus: {min: 2, max: 16}
  resumable: true
  steps: 50000
  checkpointDir: /checkpoints/elastic
  # Optional. rota estimates the sizes and types that have no row, then measures them.
  throughput:
    - {gpuType: A100, gpus: 2, stepsPerSecond: 6.1}
    - {gpuType: V100, gpus: 2, stepsPerSecond: 2.4}
  template:
    spec:
      terminationGracePeriodSeconds: 120  # Time enough to save.
      containers:
        - name: train
          image: registry.example/train:1
          command: [torchrun, train.py]
          resources:  # CPU and memory scale with the GPUs that a worker gets.
            limits: {nvidia.com/gpu: 1}
            requests: {cpu: "4", memory: 16Gi}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
