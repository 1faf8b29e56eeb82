"""What `rota status` shows: pools, queues and jobs."""
