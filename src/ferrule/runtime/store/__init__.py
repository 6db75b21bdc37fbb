"""What is remembered about each conversation. protocol.py is the interface; the rest implement it."""
