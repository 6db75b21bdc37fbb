"""This package confines a process to some paths and hosts, with the operating system's help."""
