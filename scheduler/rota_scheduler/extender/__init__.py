"""rota over HTTP: plans for the operator, and filter and prioritize for kube-scheduler."""
