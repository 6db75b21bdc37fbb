"""Editing the config files of hosts, and undoing those edits."""
