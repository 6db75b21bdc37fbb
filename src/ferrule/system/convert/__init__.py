"""Web pages and documents as text. Each is converted in a process with bounds on time and memory."""
