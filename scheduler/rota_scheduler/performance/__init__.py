"""Step 1: a job's speed and memory under a configuration. Measured beats declared beats modelled."""
