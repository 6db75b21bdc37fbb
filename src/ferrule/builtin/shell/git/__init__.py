"""This package gives git what it needs in a sandbox, and keeps secrets in a repository from commands."""
