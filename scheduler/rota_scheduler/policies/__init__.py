"""Step: policies."""
