"""A session's tools in the form that an agent framework takes. Each module imports its own framework."""
