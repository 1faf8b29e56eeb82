"""Step: solver."""
