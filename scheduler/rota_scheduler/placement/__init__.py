"""Step: placement."""
