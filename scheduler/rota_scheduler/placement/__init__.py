"""Step 5: the chosen candidates onto nodes. What does not fit goes back to the solver, in `scheduling`."""
