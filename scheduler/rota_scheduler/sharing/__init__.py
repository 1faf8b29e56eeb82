"""Several one-GPU jobs on one GPU. To the solver a shared GPU is one job, its host; the other tenants are guests."""
