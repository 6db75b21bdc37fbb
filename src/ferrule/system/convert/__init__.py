"""This package converts web pages and documents to text, in processes with time and memory limits."""
