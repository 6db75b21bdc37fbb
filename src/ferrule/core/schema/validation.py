"""This module defines the one validator, which checks the data of tools from every source."""

from typing import TYPE_CHECKING, Any

from ferrule.core.data import Json
from ferrule.core.errors import Invalid, ToolError
from ferrule.core.schema.keywords import LocalKeywords, compile_schema
from ferrule.core.schema.refs import has_recursive_union

if TYPE_CHECKING:
    from ferrule.core.schema.repair import Repair


class Validator:
    """A Validator checks data against a JSON Schema. Valid data never pays for repair or explanation.

    Args:
        may_quote: False keeps the data's values out of the errors, for data that may hold secrets.
    """

    def __init__(self, schema: Json, *, may_quote: bool = True) -> None:
        import jsonschema_rs

        self.schema = schema
        self._may_quote = may_quote
        try:
            self._compiled = compile_schema(schema)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            path = "/".join(map(str, getattr(error, "instance_path", ())))
            place = f" at {path}" if path else ""
            raise ToolError(f"The schema is not valid{place}: {getattr(error, 'message', error)}") from None
        self.is_valid = self._compiled.is_valid
        self._keywords: dict[int, LocalKeywords] = {}

    def accept(self, data: Any, what: str = "Invalid arguments", repair: "Repair" = "types") -> Any:
        """Return the data if it is valid, or else its one valid reading. Raises `Invalid`."""
        if self.is_valid(data):
            return data
        from ferrule.core.schema.problems import explain
        from ferrule.core.schema.repair import Walk

        try:
            reading = Walk(self.schema, self._local_keywords, repair).read(self.schema, data)
        except RecursionError:
            explanation = "a value does not fit the schema. Send less nesting to be told which."
        else:
            if reading.repairs and not reading.problems and self.is_valid(reading.value):
                return reading.value
            explanation = explain(reading.problems, self._may_quote)
            explanation = explanation or self._explain_first_error(reading.value)
        raise Invalid(f"{what}: {explanation}" if what else explanation)

    def _local_keywords(self, subschema: Json) -> LocalKeywords:
        if id(subschema) not in self._keywords:
            self._keywords[id(subschema)] = LocalKeywords(subschema, self.schema)
        return self._keywords[id(subschema)]

    def _explain_first_error(self, data: Any) -> str:
        """Explain a fault that the walk cannot see, such as one under `unevaluatedProperties`."""
        import jsonschema_rs

        from ferrule.core.schema.problems import explain, library_problem

        try:
            if not has_recursive_union(self.schema):  # The library's error would take exponential time.
                self._compiled.validate(data)
        except jsonschema_rs.ValidationError as error:
            return explain([library_problem([error].copy)], self._may_quote)
        return "a value does not fit the schema."
