"""The tool formats of model vendors. A provider only translates."""
