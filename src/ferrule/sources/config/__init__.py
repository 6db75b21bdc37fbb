"""This package reads config files, and applies their settings to the skills that they name."""
