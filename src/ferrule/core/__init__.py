"""This package defines tools, their schemas and their results. It opens no file and no socket."""
