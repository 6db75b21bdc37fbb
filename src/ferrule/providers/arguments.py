"""From what a model wrote for an exported schema, back to what the original schema describes."""

from contextlib import suppress
from typing import Any

import msgspec

from ferrule.core.data import Json, nests_too_deep
from ferrule.providers.schemas import Dialect, null_is_absence
from ferrule.providers.shapes import Reader, Shape, Slot, type_of

LOOKAHEAD = 3


def restore(schema: Json, dialect: Dialect, arguments: Json) -> Any:
    """Give keys their own names, and drop the nulls that stand for nothing. The runtime judges the rest."""
    own_keys = schema.get("properties", ())
    if all(key in own_keys and _is_plain(value) for key, value in arguments.items()):
        return arguments  # Most calls have nothing to restore, and reading the schema costs more than a call.
    return _Restorer(dialect).value(Reader(schema).root(), arguments)


class _Restorer:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._names: dict[Shape, dict[str, str]] = {}

    def value(self, shape: Shape, value: Any) -> Any:
        if isinstance(value, list):
            return [self._fill(shape.items, each) for each in value]
        names, restored = self._names_of(shape), {}
        # A strict schema has the model send every key. If it left one out, it meant the nulls that it sent.
        was_strict = self.dialect.all_required and len(value) >= len(shape.properties)
        for key, each in value.items():
            # A model that gives both spellings keeps both, so that neither value is lost unseen.
            name = names[key] if key in names and names[key] not in value else key
            slot = shape.properties.get(name)
            if each is not None or not slot or name in shape.required or not _drops_null(slot, was_strict):
                restored[name] = self._fill(slot or shape.others, each)
        return restored

    def _fill(self, slot: Slot | None, value: Any) -> Any:
        if slot is None:
            return value
        if _may_be_json_text(value) and not slot.takes("string"):
            # The runtime would repair this too, but by then its keys could not be renamed.
            with suppress(msgspec.DecodeError, RecursionError):
                parsed = msgspec.json.decode(value)
                value = parsed if slot.takes(type_of(parsed)) and not nests_too_deep(parsed) else value
        if not isinstance(value, dict | list):
            return value
        shapes = [each.shape for each in slot.options if each.shape.kind == type_of(value)]
        if len(shapes) > 1:
            shapes = [min(shapes, key=lambda shape: self._misfits(shape, value, LOOKAHEAD))]
        return self.value(shapes[0], value) if shapes else value

    def _names_of(self, shape: Shape) -> dict[str, str]:
        if shape not in self._names:
            self._names[shape] = {key: name for name, key in self.dialect.keys(shape.properties).items()}
        return self._names[shape]

    def _misfits(self, shape: Shape, value: Any, depth: int) -> int:
        """In how many places a value departs from a shape, to tell which branch of a union it is for."""
        if not shape.takes(type_of(value)) or value not in shape.keywords.get("enum", [value]):
            return 1
        inner: list[tuple[Slot | None, Any]] = []
        count = 0
        if isinstance(value, list):
            inner = [(shape.items, each) for each in value]
        elif isinstance(value, dict):
            given: dict[Any, Any] = {self._names_of(shape).get(key, key): each for key, each in value.items()}
            count = len(shape.required - given.keys())
            if not (shape.others and shape.others.options):
                count += len(given.keys() - shape.properties.keys())
            inner = [
                (shape.properties.get(name, shape.others), each)
                for name, each in given.items()
                if each is not None or name in shape.required
            ]
        for slot, each in inner if depth else ():
            options = slot.options if slot else ()
            count += min((self._misfits(option.shape, each, depth - 1) for option in options), default=0)
        return count


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float) and not _may_be_json_text(value)


def _may_be_json_text(value: Any) -> bool:
    return isinstance(value, str) and value[:1] in ("{", "[")


def _drops_null(slot: Slot, was_strict: bool) -> bool:
    return null_is_absence(slot) if was_strict else not slot.takes("null")
