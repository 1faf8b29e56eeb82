# train.py as a TrainingJob. The image needs torch, rota-runtime and the script.
# To run it without one, start `rota sandbox up --run-pods` from this folder.
apiVersion: rota.dev/v1alpha1
kind: TrainingJob
metadata:
  name: sorter
spec:
  gpus: {min: 1, max: 2}
  resumable: true
  steps: 5000
  checkpointDir: /sorter/checkpoints
  template:
    spec:
      containers:
        - name: train
          image: registry.example/sorter:1
          command: [torchrun, train.py, --losses=/sorter/losses.jsonl]
          volumeMounts:
            - {name: sorter, mountPath: /sorter}
      volumes:
        - name: sorter
          persistentVolumeClaim: {claimName: sorter}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sorter
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
