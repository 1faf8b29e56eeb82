"""From the view to a Snapshot, and from a Plan back to the jobs."""
