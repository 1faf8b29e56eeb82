"""Other schedulers, to compare rota with. They take a Snapshot and return a Plan, and only the simulator runs them."""
