"""One module a command. Each imports what is slow to load inside its function, so that `rota --help` stays quick."""
