"""Durable tasks: calls that are admitted now, and run later by whichever process takes them."""
