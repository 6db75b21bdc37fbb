"""What a tool is: definitions, schemas and results. Nothing here does I/O."""
