"""rota's Kubernetes resources. Nothing here imports kopf or a Kubernetes client, so the command line can use it."""
