"""The one validator, for every source."""

import re
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from ferrule.core.data import Json, has_cycle, nests_too_deep, preview, to_text
from ferrule.core.errors import Invalid, ToolError
from ferrule.core.names import suggest
from ferrule.core.schema.patterns import as_written, map_patterns, with_any_letters
from ferrule.core.schema.repair import Mend, branches_of, mistyped, repaired

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

MAX_PROBLEMS = 10
MAX_REPAIR_ROUNDS = 16
MAX_EXPLAINED_NESTING = 9
_REFERENCE = re.compile(r'"\$ref":"(?:[^"]*/)?([^"/]+)"')


class Validator:
    def __init__(self, schema: Json) -> None:
        import jsonschema_rs

        self.schema = schema
        try:
            # A format is a hint in JSON Schema, and drafts disagree; conversion checks the real type.
            self._compiled = jsonschema_rs.validator_for(
                map_patterns(with_any_letters, schema), offline=True, validate_formats=False, mask="the value"
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            place = "/".join(map(str, getattr(error, "instance_path", ())))
            problem = f"{place and f' at {place}'}: {getattr(error, 'message', error)}"
            raise ToolError(f"The schema is not valid{problem}") from None
        self.is_valid = self._compiled.is_valid

    def accept(self, data: Any, what: str = "Invalid arguments", mend: Mend = mistyped) -> Any:
        """The data if it is valid, or else its one valid reading. The data itself is never altered."""
        for _ in range(MAX_REPAIR_ROUNDS):
            if self.is_valid(data):
                return data
            if self._is_too_deep_to_explain(data):
                break
            mended = repaired(data, self._compiled.iter_errors(data), mend)
            if mended is data:
                break
            data = mended
        raise Invalid(f"{what}: {self._explain(data)}" if what else self._explain(data))

    @cached_property
    def _has_recursive_union(self) -> bool:
        """Checking one is quick, but listing its errors tries every branch at every level."""
        definitions = self.schema.get("$defs") or self.schema.get("definitions") or {}
        texts = {name: to_text(each) for name, each in definitions.items()} | {"#": to_text(self.schema)}
        uses = {name: set(_REFERENCE.findall(text)) for name, text in texts.items()}
        return has_cycle(uses) and any(keyword in texts["#"] for keyword in ('"anyOf"', '"oneOf"'))

    def _is_too_deep_to_explain(self, data: Any) -> bool:
        return self._has_recursive_union and nests_too_deep(data, MAX_EXPLAINED_NESTING)

    def _explain(self, data: Any) -> str:
        if self._is_too_deep_to_explain(data):
            return "a value does not fit the schema. Send less nesting to be told which."
        errors = islice(self._compiled.iter_errors(data), MAX_PROBLEMS)
        problems = list(dict.fromkeys(problem for error in errors for problem in self._problems(error)))
        return "\n".join(problems[:MAX_PROBLEMS])

    def _problems(self, error: "ValidationError") -> list[str]:
        path, kind = error.instance_path, error.kind.as_dict()
        if error.kind.name == "required":
            return [f"{_spell([*path, kind['property']])}: is required."]
        if error.kind.name in ("additionalProperties", "unevaluatedProperties"):
            return self._unknown_keys(error, kind["unexpected"])
        if branches := branches_of(error):
            fitting = [branch for branch in branches if not _wanted_types(branch, path)]
            if fitting:
                closest = min(fitting, key=len)[:MAX_PROBLEMS]
                return [problem for each in closest for problem in self._problems(each)]
            kind = {"types": [name for branch in branches for name in _wanted_types(branch, path)]}
        if "types" in kind:
            problem = f"expected {' or '.join(dict.fromkeys(kind['types']))}, got {preview(error.instance)}."
        elif "options" in kind:
            names = [each for each in kind["options"] if isinstance(each, str)]
            problem = f"expected one of {preview(kind['options'], 500)}, got {preview(error.instance)}."
            problem += suggest(error.instance, names) if isinstance(error.instance, str) else ""
        else:
            problem = f"{as_written(error.message)[:500]} (got {preview(error.instance)})."
        return [f"{_spell(path)}: {problem}" if path else problem]

    def _unknown_keys(self, error: "ValidationError", keys: list[str]) -> list[str]:
        try:
            owner: Any = self.schema
            for step in error.schema_path[:-1]:
                owner = owner[int(step)] if isinstance(owner, list) else owner[str(step)]
            known = list(owner["properties"])
        except (LookupError, TypeError):  # The location is relative to an `$id`, or names no properties.
            known = []
        listing = f" Known keys: {', '.join(known[:30])}." if known else ""
        return [
            f"{_spell([*error.instance_path, key])}: unknown key.{suggest(key, known) or listing}"
            for key in keys[:MAX_PROBLEMS]
        ]


def _wanted_types(branch: "list[ValidationError]", path: list[str | int]) -> list[str]:
    """The types that a branch of a union wanted, if the value at `path` is of another."""
    wrong = [each for each in branch if each.kind.name == "type" and each.instance_path == path]
    return [name for each in wrong for name in each.kind.as_dict()["types"]]


def _spell(path: list[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return "".join(steps).removeprefix(".")
