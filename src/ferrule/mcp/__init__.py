"""The Model Context Protocol, in both eras."""
