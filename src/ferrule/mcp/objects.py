"""Moved to core/objects.py."""

from ferrule.core.objects import prompt_object as prompt_object
from ferrule.core.objects import resource_object as resource_object
from ferrule.core.objects import result_object as result_object
from ferrule.core.objects import tool_object as tool_object
