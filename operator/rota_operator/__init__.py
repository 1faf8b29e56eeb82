"""The Kubernetes operator: API types, the cluster view, and the cycle that acts on plans."""
