"""A real Kubernetes control plane on loopback, with rota on it and virtual GPU nodes. `lifecycle` is the way in."""
