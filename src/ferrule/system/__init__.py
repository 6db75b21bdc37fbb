"""What Ferrule needs of the operating system: a loop, threads, child processes and places on disk."""
