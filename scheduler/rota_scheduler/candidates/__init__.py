"""Step 2: each job's configurations (GPU type, count, spread over nodes, execution plan), less the dominated ones."""
