"""One process that stands in for the kubelets of all virtual nodes."""
