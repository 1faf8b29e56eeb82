"""Replays a trace of jobs against the product's `plan()`, or against a baseline, on a cluster that exists only here."""
