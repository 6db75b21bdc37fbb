"""A return type as an output schema, and as the way to cut what is returned to its fields."""

from collections.abc import Callable
from functools import cache, partial, reduce
from operator import or_
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from ferrule.core.content import Document, Message, Part
from ferrule.core.data import Json, to_text
from ferrule.core.result import Result
from ferrule.core.schema.annotations import mentions
from ferrule.core.schema.parameter import object_schema
from ferrule.core.schema.shapes import Convert, describe, inline_root
from ferrule.core.schema.validation import Validator

_CONTENT = (Result, Document, Message, *get_args(Part))


def output_fields(annotation: Any, promised: bool) -> Json:
    """Those of a `Tool`. It has a schema only if one is `promised`, and the type is nothing but data."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    data = [each for each in options if not mentions(each, _CONTENT)]
    if annotation in (str, NoneType):
        return {"value_schema": {"type": "string" if annotation is str else "null"}}
    if not data or annotation is Any:
        return {}
    is_all_data = len(data) == len(options)
    definitions: Json = {}
    schema, dump = describe(annotation if is_all_data else reduce(or_, data), definitions, output=True)
    alone = inline_root(schema, definitions)
    if not (promised and is_all_data):
        has_fields = '"properties"' in to_text(alone)
        return {"dump": partial(_cut, dump, cache(lambda: Validator(alone)))} if has_fields else {}
    if alone.get("type") == "object":
        return {"output_schema": alone, "dump": dump}
    wrapped = inline_root(object_schema({"result": schema}, ["result"]), definitions)
    return {"output_schema": wrapped, "dump": dump, "wraps_output": True}


def _cut(dump: Convert, validator: Callable[[], Validator], value: Any) -> Any:
    return validator().accept(dump(value), "", repair="unknown_keys")
