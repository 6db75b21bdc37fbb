"""This module collects the targets by name."""

from fuzz import configs, content, permissions, protocol, schemas
from fuzz.target import Target

TARGETS = {}
for module in (protocol, permissions, configs, schemas, content):
    for name, value in vars(module).items():
        if isinstance(value, Target):
            TARGETS[name] = value
