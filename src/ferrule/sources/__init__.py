"""This package holds the sources that tools come from. A source only builds skills."""
