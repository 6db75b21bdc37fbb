"""This package loads SKILL.md folders."""
