"""What `rota explain` says of a job, submitted or not."""
