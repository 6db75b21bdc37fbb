"""This package is the Streamable HTTP transport. Start at app.py, and then read endpoint.py."""
