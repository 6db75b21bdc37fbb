"""Give a session's tools to an agent framework. Each module imports its own framework."""
