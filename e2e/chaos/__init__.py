"""A seeded run of faults against a sandbox, judged from the watch stream alone."""
