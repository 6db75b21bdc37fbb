"""This package defines tools that run a program."""
