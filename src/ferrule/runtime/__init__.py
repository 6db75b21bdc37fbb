"""The one path that every call takes. Start with pipeline.py."""
