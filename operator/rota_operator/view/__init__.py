"""What the operator knows of the cluster: each object trimmed to what a cycle reads."""
