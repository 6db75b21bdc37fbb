"""This package carries a host's deny and ask rules over to Ferrule, where the tools have other names."""
