"""Code mode: a model writes a script that calls the tools, and every call in it is judged."""
