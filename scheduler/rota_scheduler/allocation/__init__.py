"""Step 4 in the cluster's terms: pools, node sets, queues, priorities and job classes, as solves of `solver`."""
