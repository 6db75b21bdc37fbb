"""Where tools come from. A source only builds skills."""
