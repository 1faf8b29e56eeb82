"""Step: candidates."""
