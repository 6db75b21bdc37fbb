"""The skills that ship with Ferrule, written on its public API."""
