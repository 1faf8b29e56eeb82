# A job of Kubeflow's Training Operator, to try `rota import` on.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: imported
  labels: {kueue.x-k8s.io/queue-name: research}
spec:
  runPolicy: {suspend: true, backoffLimit: 3}
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: pytorch
              image: registry.example/train:1
              command: [torchrun, --nnodes=2, --nproc-per-node=4, "--rdzv-endpoint=imported-worker-0:23456", train.py]
              resources:
                limits: {nvidia.com/gpu: 4}
