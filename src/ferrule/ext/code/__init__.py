"""In code mode, a model writes a script that calls the tools, and the policy checks every call."""
