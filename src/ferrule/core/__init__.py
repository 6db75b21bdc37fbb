"""What a tool is: definitions, schemas and results. It opens no file and no socket."""
