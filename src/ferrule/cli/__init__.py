"""The `ferrule` command: one module a subcommand."""
