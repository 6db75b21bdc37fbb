"""This module derives from a return type the output schema, and the function that dumps a returned value."""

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
from ferrule.core.schema.shapes import Convert, describe_type, inline_root
from ferrule.core.schema.validation import Validator

_CONTENT = (Result, Document, Message, *get_args(Part))


def output_fields(annotation: Any, promised: bool) -> Json:
    """Return the fields of a `Tool` that follow from a return type.

    The tool gets an output schema only if one is `promised`, and the type is nothing but data.
    """
    if annotation is str:
        return {"value_schema": {"type": "string"}}
    if annotation is NoneType:
        return {"value_schema": {"type": "null"}}
    is_union = get_origin(annotation) in (Union, UnionType)
    options = get_args(annotation) if is_union else [annotation]
    data_options = [option for option in options if not mentions(option, _CONTENT)]
    if not data_options or annotation is Any:
        return {}
    is_all_data = len(data_options) == len(options)
    data_type = annotation if is_all_data else reduce(or_, data_options)
    definitions: Json = {}
    schema, dump = describe_type(data_type, definitions, output=True)
    whole_schema = inline_root(schema, definitions)
    if not (promised and is_all_data):
        if '"properties"' not in to_text(whole_schema):
            return {}
        get_validator = cache(lambda: Validator(whole_schema))
        return {"dump": partial(_dump_declared_fields, dump, get_validator)}
    if whole_schema.get("type") == "object":
        return {"output_schema": whole_schema, "dump": dump}
    wrapped = inline_root(object_schema({"result": schema}, ["result"]), definitions)
    return {"output_schema": wrapped, "dump": dump, "wraps_output": True}


def _dump_declared_fields(dump: Convert, get_validator: Callable[[], Validator], value: Any) -> Any:
    """Return a value as JSON data, without the fields that its return type does not declare."""
    return get_validator().accept(dump(value), "", repair="unknown_keys")
