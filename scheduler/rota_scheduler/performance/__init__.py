"""Step: performance."""
