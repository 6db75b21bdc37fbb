"""Read, search and change the files of the workspace."""
