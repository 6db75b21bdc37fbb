"""This package is the `ferrule` command. Each subcommand has a module, whose docstring is its help."""
