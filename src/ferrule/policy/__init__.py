"""This package decides whether a call may run, with pure functions for rules, subjects and taint."""
