"""This module finds the problems in data that fails its schema, and repairs those that are unambiguous.

jsonschema-rs says quickly whether data is valid. Its list of errors is slow, because it tries every
branch of every union at every level, and builds all errors at once. This walk visits each value once for
each subschema, and stops after a few problems, so its cost is linear in the size of the data.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ferrule.core.data import Json, nests_too_deep
from ferrule.core.schema.keywords import LocalKeywords
from ferrule.core.schema.problems import (
    MAX_PROBLEMS,
    Problem,
    library_problem,
    plain_problem,
    unknown_key,
    wrong_type,
)
from ferrule.core.schema.refs import reference_of, resolve_local

Repair = Literal["types", "unknown_keys", "none"]
"""A Repair says which problems to repair.

`types` parses JSON that was sent as text, converts an integer that was sent for a string, and drops a null
or an empty string that stands for an omitted property.
`unknown_keys` drops the keys that a closed object does not declare.
"""


class Reading(Struct):
    """A Reading is the result of checking a value against one subschema, with any repairs applied."""

    value: Any
    repairs: int = 0
    problems: list[Problem] = []
    wanted_types: list[str] = []
    """This field lists the subschema's types if the value has none of them."""


class Walk:
    """A Walk reads one piece of data against a schema. The data itself is never altered."""

    def __init__(self, root: Json, keywords: Callable[[Json], LocalKeywords], repair: Repair) -> None:
        self._root = root
        self._keywords = keywords
        self._repair = repair
        self._seen: dict[tuple[str, int], tuple[Any, Reading]] = {}

    @cached_property
    def _strict(self) -> "Walk":
        return self if self._repair == "none" else Walk(self._root, self._keywords, "none")

    def read(self, schema: Any, value: Any) -> Reading:
        if schema is False:
            return Reading(value, problems=[plain_problem("no value is allowed here.")])
        if not isinstance(schema, dict):
            return Reading(value)
        keywords = self._keywords(schema)
        reading = Reading(value)
        if self._repair == "types" and isinstance(value, str) and not keywords.validator.is_valid(value):
            reading = _read_json_text(value, keywords)
        elif self._repair == "types" and type(value) is int and not keywords.validator.is_valid(value):
            reading = _integer_as_string(value, keywords)
        if not keywords.has_type(reading.value):
            return Reading(value, problems=[wrong_type(keywords.types, value)], wanted_types=keywords.types)
        if isinstance(reading.value, dict):
            self._read_object(schema, keywords, reading)
        elif isinstance(reading.value, list | tuple):
            self._read_array(schema, reading)
        self._apply_subschemas(schema, reading)
        if not keywords.validator.is_valid(reading.value):
            reading.problems.append(library_problem(partial(keywords.validator.iter_errors, reading.value)))
        return reading

    def _read_object(self, schema: Json, keywords: LocalKeywords, reading: Reading) -> None:
        properties = schema.get("properties", {})
        additional = schema.get("additionalProperties", True)
        repaired = {}
        for key, value in reading.value.items():
            if len(reading.problems) >= MAX_PROBLEMS:
                return
            if "propertyNames" in schema:
                name_problems = self._strict.read(schema["propertyNames"], key).problems
                reading.problems += [problem.inside(key) for problem in name_problems]
            subschemas = [subschema for matches, subschema in keywords.key_patterns if matches(key)]
            if key in properties:
                subschemas.append(properties[key])
            if not subschemas and additional is False:
                if self._repair == "unknown_keys":
                    reading.repairs += 1
                else:
                    reading.problems.append(unknown_key(key, properties))
                continue
            member = Reading(value)
            for subschema in subschemas or [additional]:
                _merge(member, self.read(subschema, member.value))
            # Only a declared property is dropped. In a map, a null or an empty string is data.
            if self._repair == "types" and key in properties and _is_omitted(value, member):
                reading.repairs += 1
                continue
            repaired[key] = member.value
            _add_member(reading, key, member)
        if reading.repairs:
            reading.value = repaired

    def _read_array(self, schema: Json, reading: Reading) -> None:
        leading, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # Drafts before 2020-12 spell a tuple this way.
            leading, rest = rest, schema.get("additionalItems", True)
        repaired = []
        for index, value in enumerate(reading.value):
            if len(reading.problems) >= MAX_PROBLEMS:
                return
            member = self.read(leading[index] if index < len(leading) else rest, value)
            repaired.append(member.value)
            _add_member(reading, index, member)
        if reading.repairs:
            reading.value = repaired

    def _apply_subschemas(self, schema: Json, reading: Reading) -> None:
        """Apply the subschemas that constrain the value itself, such as `$ref`, `allOf` and `if`."""
        if reference := reference_of(schema):
            _merge(reading, self._read_reference(reference, reading.value))
        for part in schema.get("allOf", ()):
            _merge(reading, self.read(part, reading.value))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                _merge(reading, self._read_union(schema[keyword], reading.value, keyword == "oneOf"))
        if "if" in schema:
            consequence = "else" if self._strict.read(schema["if"], reading.value).problems else "then"
            _merge(reading, self.read(schema.get(consequence), reading.value))
        for key, part in schema.get("dependentSchemas", {}).items():
            if isinstance(reading.value, dict) and key in reading.value:
                _merge(reading, self.read(part, reading.value))

    def _read_reference(self, reference: str, value: Any) -> Reading:
        """Read a value against a `$ref`. All recursion passes here, so the cache keeps the walk linear."""
        key = reference, id(value)
        if key not in self._seen:
            # Keeping the value stops its id from being reused. The first entry ends a reference cycle.
            self._seen[key] = value, Reading(value)
            self._seen[key] = value, self.read(resolve_local(self._root, reference), value)
        return self._seen[key][1]

    def _read_union(self, branches: list[Any], value: Any, must_fit_one: bool) -> Reading:
        readings = [self.read(branch, value) for branch in branches]
        fitting = [reading for reading in readings if not reading.problems]
        exact = [reading for reading in fitting if not reading.repairs]
        if must_fit_one and len(exact) > 1:
            return Reading(value, problems=[plain_problem("it fits more than one of the choices in oneOf.")])
        if exact:
            return exact[0]
        if not fitting:
            return _closest(readings, value)
        if self._repair == "unknown_keys":
            return min(fitting, key=lambda reading: reading.repairs)
        if all(reading.value == fitting[0].value for reading in fitting[1:]):
            return fitting[0]
        return self._strict._read_union(branches, value, must_fit_one)  # An ambiguous repair is refused.


def _closest(readings: Iterable[Reading], value: Any) -> Reading:
    """Return the failure of the branch of a union that the value was most likely meant for."""
    of_right_type = [reading for reading in readings if not reading.wanted_types]
    if of_right_type:
        return min(of_right_type, key=lambda reading: len(reading.problems))
    types = [name for reading in readings for name in reading.wanted_types]
    return Reading(value, problems=[wrong_type(types, value)], wanted_types=types)


def _merge(reading: Reading, other: Reading) -> None:
    reading.value = other.value
    reading.repairs += other.repairs
    reading.problems += other.problems[: MAX_PROBLEMS - len(reading.problems)]
    reading.wanted_types = reading.wanted_types or other.wanted_types


def _add_member(reading: Reading, step: str | int, member: Reading) -> None:
    reading.repairs += member.repairs
    for problem in member.problems:
        reading.problems.append(problem.inside(step))


def _is_omitted(value: Any, reading: Reading) -> bool:
    """Return whether a value stands for an omitted property. Models send null or an empty string for one."""
    if value is None:
        return bool(reading.problems)
    return value == "" and bool(reading.wanted_types)


def _integer_as_string(number: int, keywords: LocalKeywords) -> Reading:
    """Convert an integer to a string if one is wanted. Floats are not converted: 1.10 would become "1.1"."""
    is_string_wanted = "string" in keywords.types and not keywords.has_type(number)
    if is_string_wanted or str(number) in keywords.choices:
        return Reading(str(number), repairs=1)
    return Reading(number)


def _read_json_text(text: str, keywords: LocalKeywords) -> Reading:
    """Read a string as JSON, if that gives a type or a choice that the subschema asks for."""
    try:
        parsed = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return Reading(text)
    is_rounded = isinstance(parsed, float) and abs(parsed) >= 2**53 and "number" not in keywords.types
    if isinstance(parsed, str) or is_rounded or nests_too_deep(parsed):
        return Reading(text)
    has_wanted_type = keywords.types and not keywords.has_type(text) and keywords.has_type(parsed)
    if has_wanted_type or parsed in keywords.choices:
        return Reading(parsed, repairs=1)
    return Reading(text)
