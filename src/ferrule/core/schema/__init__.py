"""Signatures as JSON Schemas, and the validation of data against them."""
