"""What running jobs report, and what rota learns from it."""
