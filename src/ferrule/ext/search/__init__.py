"""With tool search, a model is shown a way to find tools instead of the tools themselves."""
