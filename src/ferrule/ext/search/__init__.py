"""Tool search: a model is shown a way to find tools, in place of the tools."""
