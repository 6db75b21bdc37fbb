"""Map the arguments that a model wrote for an exported schema back to the tool's own schema."""

from typing import Any

import msgspec

from ferrule.core.data import Json, nests_too_deep
from ferrule.providers.keywords import type_of
from ferrule.providers.schemas import Dialect, null_means_absent
from ferrule.providers.shapes import Choice, Reader, Shape

LOOKAHEAD = 3
"""This many levels of a value are examined to tell which branch of a union it belongs to."""


def restore(schema: Json, dialect: Dialect, arguments: Json) -> Any:
    """Give keys their own names, and drop the nulls that mean "left out". The runtime validates the rest."""
    own_keys = schema.get("properties", ())
    if all(key in own_keys and _is_plain(value) for key, value in arguments.items()):
        return arguments  # Most calls have nothing to restore, and reading the schema costs more than a call.
    return _Restorer(dialect).restore_object(Reader(schema).root(), arguments)


class _Restorer:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._names: dict[Shape, dict[str, str]] = {}

    def restore_object(self, shape: Shape, value: Json) -> Json:
        names = self._names_by_key(shape)
        # A strict schema has the model send every key. If it left one out, it meant the nulls that it sent.
        was_strict = self.dialect.all_required and len(value) >= len(shape.properties)
        restored = {}
        for key, member in value.items():
            # A model that gives both spellings keeps both, so that neither value is lost unseen.
            name = names[key] if key in names and names[key] not in value else key
            choice = shape.properties.get(name)
            if member is None and choice and name not in shape.required and _drops_null(choice, was_strict):
                continue
            restored[name] = self._restore(choice or shape.additional, member)
        return restored

    def _restore(self, choice: Choice | None, value: Any) -> Any:
        if choice is None:
            return value
        if _may_be_json_text(value) and not choice.takes("string"):
            # The runtime would repair this too, but by then its keys could not be renamed.
            value = _parsed_if_it_fits(value, choice)
        if not isinstance(value, dict | list):
            return value
        shapes = [option.shape for option in choice.options if option.shape.kind == type_of(value)]
        if not shapes:
            return value
        if len(shapes) > 1:
            shapes.sort(key=lambda shape: self._count_mismatches(shape, value, LOOKAHEAD))
        if isinstance(value, list):
            return [self._restore(shapes[0].items, item) for item in value]
        return self.restore_object(shapes[0], value)

    def _names_by_key(self, shape: Shape) -> dict[str, str]:
        if shape not in self._names:
            self._names[shape] = {key: name for name, key in self.dialect.keys(shape.properties).items()}
        return self._names[shape]

    def _count_mismatches(self, shape: Shape, value: Any, depth: int) -> int:
        """Return the number of places, down to a depth, in which a value does not fit a shape."""
        if not shape.takes(type_of(value)) or value not in shape.keywords.get("enum", [value]):
            return 1
        count = 0
        members: list[tuple[Choice | None, Any]] = []
        if isinstance(value, list):
            members = [(shape.items, item) for item in value]
        elif isinstance(value, dict):
            names = self._names_by_key(shape)
            given: dict[Any, Any] = {names.get(key, key): member for key, member in value.items()}
            count = len(shape.required - given.keys())
            if not shape.additional or not shape.additional.options:
                count += len(given.keys() - shape.properties.keys())
            for name, member in given.items():
                if member is not None or name in shape.required:
                    members.append((shape.properties.get(name, shape.additional), member))
        if depth == 0:
            return count
        for choice, member in members:
            if choice and choice.options:
                count += min(
                    self._count_mismatches(option.shape, member, depth - 1) for option in choice.options
                )
        return count


def _parsed_if_it_fits(text: str, choice: Choice) -> Any:
    try:
        parsed = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
    return parsed if choice.takes(type_of(parsed)) and not nests_too_deep(parsed) else text


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float) and not _may_be_json_text(value)


def _may_be_json_text(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("{", "["))


def _drops_null(choice: Choice, was_strict: bool) -> bool:
    return null_means_absent(choice) if was_strict else not choice.takes("null")
