"""Present tools to a script as functions, whose names and parameters are Python identifiers."""

import builtins
import keyword
import re
from collections.abc import Container, Iterable, Sequence
from functools import cached_property

from ferrule.core.data import Json, as_table
from ferrule.core.names import suggest
from ferrule.core.tool import Tool
from ferrule.core.transform import Toolset
from ferrule.core.verdict import Caller

BUILTINS = frozenset(dir(builtins)) - {"copyright", "credits", "exit", "help", "license", "quit"}
_NOT_IN_A_NAME = re.compile(r"\W", re.ASCII)


class Function:
    """A Function pairs a tool with its name in a script."""

    def __init__(self, name: str, tool: Tool) -> None:
        self.name = name
        self.tool = tool

    @cached_property
    def parameters(self) -> dict[str, str]:
        """Return a mapping from each keyword in a script to the name of the tool's parameter."""
        return python_names(as_table(self.tool.schema.get("properties")))

    def arguments(self, keywords: Json) -> Json:
        """Return a call's arguments under the names that the tool knows."""
        return {self.parameters.get(name, name): value for name, value in keywords.items()}


class Functions:
    """Functions indexes a toolset's current tools by their names in a script."""

    def __init__(self, toolset: Toolset, extra_tools: Sequence[Tool]) -> None:
        self.tools = toolset.tools
        self._toolset = toolset
        tools = {tool.name: tool for tool in (*self.tools, *extra_tools)}
        names = python_names(tools, reserved=BUILTINS)
        self._by_name = {name: Function(name, tools[tool_name]) for name, tool_name in names.items()}
        self._by_tool_name = {function.tool.name: function for function in self._by_name.values()}

    def get(self, name: str, caller: Caller) -> Function | None:
        """Return the function with this name, unless it is hidden from the caller."""
        return self._if_offered(self._by_name.get(name), caller)

    def for_tool(self, tool_name: str, caller: Caller) -> Function | None:
        return self._if_offered(self._by_tool_name.get(tool_name), caller)

    def suggest(self, name: str, caller: Caller) -> str:
        return suggest(name, (known for known in self._by_name if self.get(known, caller)))

    def _if_offered(self, function: Function | None, caller: Caller) -> Function | None:
        if function and self._toolset.offers(function.tool, caller):
            return function
        return None


def python_names(names: Iterable[str], reserved: Container[str] = ()) -> dict[str, str]:
    """Return a mapping from a unique identifier to each name. A name that is usable as one is kept."""
    identifiers = {name: _identifier(name, reserved) for name in names}
    taken = {name for name, identifier in identifiers.items() if name == identifier}
    by_identifier = {}
    for name, identifier in identifiers.items():
        while identifier != name and identifier in taken:
            identifier += "_"
        taken.add(identifier)
        by_identifier[identifier] = name
    return by_identifier


def _identifier(name: str, reserved: Container[str]) -> str:
    identifier = _NOT_IN_A_NAME.sub("_", name)
    if not identifier.isidentifier():
        identifier = f"_{identifier}"
    if keyword.iskeyword(identifier) or identifier in reserved:
        identifier += "_"
    return identifier
