"""What is remembered about each conversation: in one process, or in a database that several share."""
