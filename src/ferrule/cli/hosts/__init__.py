"""This package edits the config files of hosts, and undoes those edits."""
