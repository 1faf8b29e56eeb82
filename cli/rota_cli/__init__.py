"""The `rota` command and its sandbox."""
