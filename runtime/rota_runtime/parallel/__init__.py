"""Execution plans, on PyTorch's own parts. Each gives the gradient that one process would get from the global batch."""
