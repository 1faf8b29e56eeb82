"""The planning core, its HTTP service and its simulator. `planner.plan` decides everything."""
