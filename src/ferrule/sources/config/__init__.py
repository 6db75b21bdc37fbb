"""Config files, and what they do to the skills that they name."""
