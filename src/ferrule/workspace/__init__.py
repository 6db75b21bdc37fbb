"""This package holds the one policy on the workspace's files, for every tool that reads or writes them."""
