"""A Python function as a tool's description, schemas and handler."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from ferrule.core.content import Document, Message, Part
from ferrule.core.context import Context
from ferrule.core.data import Json, to_data
from ferrule.core.errors import Invalid
from ferrule.core.parameter import object_schema
from ferrule.core.result import Result
from ferrule.core.shapes import Convert, describe, inline_root

_EMPTY = inspect.Parameter.empty
_CONTENT = (Result, Document, Message, *get_args(Part))


class Signature:
    """What a function takes and gives. `problems` lists why it cannot be a tool."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.problems: list[str] = []
        self._converters: dict[str, tuple[Any, Convert]] = {}
        self._fallbacks: dict[str, Callable[[], Any]] = {}
        self._context: str | None = None
        self._source = source = underlying(function)
        self.name: str = getattr(source, "__name__", "") or type(function).__name__
        if source is getattr(function, "__call__", None):  # noqa: B004
            self.name = type(function).__name__
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            self.problems.append("a generator cannot be a tool: return a value, and use ctx.progress()")
        self.description, notes = _read_docstring(inspect.getdoc(source) or "")
        signature = inspect.signature(function)
        self._returns = signature.return_annotation
        self.schema = self._input_schema(signature, notes)

    def invoke(self, arguments: Json, ctx: Context) -> Any:
        keywords = {}
        for name, value in arguments.items():
            annotation, convert = self._converters[name]
            try:
                keywords[name] = value if type(value) is annotation else convert(value)
            except ValueError as error:
                problem, _, place = str(error).partition(" - at `$")
                raise Invalid(f"Invalid arguments: {name}{place[:-1]}: {problem}") from None
        if self._fallbacks:
            keywords |= {name: make() for name, make in self._fallbacks.items() if name not in keywords}
        if self._context:
            keywords[self._context] = ctx
        return self.function(**keywords)

    def output_schema(self) -> tuple[Json | None, bool]:
        """The schema of structured results, and whether it wraps the value as `{"result": value}`."""
        try:
            annotation = self._resolve(self._returns)
            if annotation in (Any, str, NoneType) or _mentions(annotation, _CONTENT):
                return None, False
            definitions: Json = {}
            schema, _ = describe(annotation, definitions, output=True)
        except (NameError, TypeError) as error:
            self.problems.append(f"return type: {error}")
            return None, False
        alone = inline_root(schema, definitions)
        if alone.get("type") == "object":
            return alone, False
        return inline_root(object_schema({"result": schema}, ["result"]), definitions), True

    def _input_schema(self, signature: inspect.Signature, notes: dict[str, str]) -> Json:
        properties: Json = {}
        definitions: Json = {}
        required = []
        for name, parameter in signature.parameters.items():
            try:
                if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    raise TypeError(f"is {parameter.kind.description}, but arguments arrive by name")
                if name == "self" and parameter.annotation is _EMPTY:
                    raise TypeError("register the method of an instance: skill.tool(instance.method)")
                annotation = self._resolve(parameter.annotation)
                if _mentions(annotation, (Context,)):
                    self._context = name
                    continue
                annotation, default = self._unpack_field(name, annotation, parameter.default)
                schema, convert = describe(annotation, definitions)
                if default is not _EMPTY:
                    schema["default"] = to_data(default)
                elif name not in self._fallbacks:
                    required.append(name)
            except (NameError, TypeError, ValueError) as error:
                self.problems.append(f"parameter {name!r}: {error}")
                continue
            if notes.get(name):
                schema.setdefault("description", notes[name])
            properties[name] = schema
            self._converters[name] = annotation, convert
        return inline_root(object_schema(properties, required), definitions)

    def _resolve(self, annotation: Any) -> Any:
        if annotation is _EMPTY:
            return Any
        if type(annotation) is type:
            return annotation
        # One at a time, so that each name that is missing is reported.
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        scope = getattr(inspect.unwrap(self._source), "__globals__", {})
        return get_type_hints(holder, scope, _enclosing_names(self._source), include_extras=True)["it"]

    def _unpack_field(self, name: str, annotation: Any, default: Any) -> tuple[Any, Any]:
        """Read `limit: int = Field(10, ge=1)` as an annotation and a default."""
        if type(default).__name__ != "FieldInfo":
            return annotation, default
        from pydantic import Field

        kept = ("description", "title", "examples", "json_schema_extra", "discriminator")
        notes = Field(**{each: getattr(default, each) for each in kept})
        annotation = Annotated[annotation, *default.metadata, notes]
        if default.is_required():
            return annotation, _EMPTY
        self._fallbacks[name] = partial(default.get_default, call_default_factory=True)
        return annotation, _EMPTY if default.default_factory else default.default


def underlying(function: Any) -> Any:
    """The function that does the work of a partial or of a callable object."""
    while isinstance(function, partial):
        function = function.func
    is_plain = inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__")
    return function if is_plain else function.__call__


def _enclosing_names(function: Any) -> dict[str, Any]:
    """The local names around a nested function, which its postponed annotations may use."""
    outer = getattr(function, "__qualname__", "").rpartition(".<locals>.")[0]
    frame = sys._getframe() if outer else None
    while frame and frame.f_code.co_qualname != outer:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def _mentions(annotation: Any, classes: tuple[type, ...]) -> bool:
    if get_origin(annotation) in (Union, UnionType, Annotated, list, tuple):
        return any(_mentions(each, classes) for each in get_args(annotation))
    return annotation in classes


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description and the notes on parameters, in Google, NumPy or Sphinx style."""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {each.arg_name: " ".join((each.description or "").split()) for each in parsed.params}
    gap = "\n\n" if parsed.blank_after_short_description else "\n"
    return gap.join(filter(None, [parsed.short_description, parsed.long_description])), notes
