"""Optional features. Each is built on the runtime's public seams alone."""
