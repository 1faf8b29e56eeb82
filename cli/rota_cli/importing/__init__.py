"""Turns other controllers' jobs into TrainingJobs: each kind is read as a `Gang`, which `conversion` finishes."""
