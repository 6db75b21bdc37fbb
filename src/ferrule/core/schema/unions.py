"""This module makes pydantic convert recursive unions in linear time.

pydantic tries every branch of a union that has no discriminator, at every level, which takes exponential
time. Here each such union gets a discriminator: the first branch whose JSON Schema the value fits.
"""

from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator, core_schema

from ferrule.core.data import Json
from ferrule.core.schema.validation import Validator

TAG_PREFIX = "<branch "
"""Each tag starts with this. pydantic puts the tags in an error's location."""
_ANY_BRANCH = f"{TAG_PREFIX}any>"


class _JsonOnly(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {"not": {}}  # No JSON fits a branch that is for Python objects alone.


def linear_validator(schema: Any, config: Any, close: Callable[[Json], None]) -> SchemaValidator:
    """Return a validator for a pydantic core schema. `close` changes a branch's JSON Schema in place."""
    definitions = schema["definitions"] if schema["type"] == "definitions" else []

    def branch_validator(branch: Any) -> Validator:
        json_schema = _JsonOnly().generate(core_schema.definitions_schema(branch, definitions))
        close(json_schema)
        return Validator(json_schema)

    def rewrite(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(rewrite(item) for item in node)
        if type(node) is not dict:
            return node
        copy = {key: value if _is_data(node, key) else rewrite(value) for key, value in node.items()}
        if node.get("type") != "union" or not _has_reference(node):
            return copy
        return _discriminated(copy, [branch_validator(branch) for branch in _branches(node)])

    # A model's own validator is the one with the slow unions, so it must not be reused.
    return SchemaValidator(rewrite(schema), config, _use_prebuilt=False)


def _has_reference(node: Any) -> bool:
    """Return whether a core schema refers to a definition, which it must do to be recursive."""
    if type(node) is dict:
        return "schema_ref" in node or _has_reference(list(node.values()))
    return type(node) in (list, tuple) and any(_has_reference(item) for item in node)


def _is_data(node: Json, key: str) -> bool:
    """Return whether a key of a core schema holds the user's data, which may look like a schema."""
    return isinstance(node.get("type"), str) and key in ("default", "expected", "metadata")


def _branches(union: Json) -> list[Any]:
    return [choice[0] if isinstance(choice, tuple) else choice for choice in union["choices"]]


def _discriminated(union: Json, validators: list[Validator]) -> Any:
    tags = [f"{TAG_PREFIX}{number}>" for number in range(len(validators))]

    def choose(value: Any) -> str:
        # Only containers recurse. For the rest pydantic chooses better, as between a date and a string.
        if isinstance(value, dict | list):
            for tag, validator in zip(tags, validators, strict=True):
                try:
                    if validator.is_valid(value):
                        return tag
                except ValueError:  # A validator of the user's has put Python objects in the data.
                    break
        return _ANY_BRANCH

    reference = union.pop("ref", None)
    choices = dict(zip(tags, _branches(union), strict=True)) | {_ANY_BRANCH: union}
    return core_schema.tagged_union_schema(choices, choose, ref=reference)
