"""One job's life: what its spec asks for, what its pods say, and what its status becomes. No I/O."""
