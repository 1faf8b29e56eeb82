"""Elastic training for PyTorch."""
