"""This module derives a tool's description, schemas and handler from a Python function."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from ferrule.core.context import Context
from ferrule.core.data import Json, to_data
from ferrule.core.errors import Invalid
from ferrule.core.foreign import injecting_library, mcp_class_name
from ferrule.core.schema.annotations import mentions, types_within
from ferrule.core.schema.docstring import read_docstring
from ferrule.core.schema.parameter import object_schema
from ferrule.core.schema.returns import output_fields
from ferrule.core.schema.shapes import Convert, describe_type, inline_root

_EMPTY = inspect.Parameter.empty
_FIELD_NOTES = ("description", "title", "examples", "json_schema_extra", "discriminator")


class Signature:
    """A Signature describes what a function takes and returns. `problems` lists why it cannot be a tool."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.problems: list[str] = []
        self._converters: dict[str, tuple[str, Any, Convert]] = {}
        self._default_factories: dict[str, Callable[[], Any]] = {}
        self._context_parameter: str | None = None
        source = underlying(function)
        self._source = source
        self.name: str = getattr(source, "__name__", "") or type(function).__name__
        if source is getattr(function, "__call__", None):  # noqa: B004
            self.name = type(function).__name__
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            self.problems.append("a generator cannot be a tool: return a value, and use ctx.progress()")
        self.description, notes = read_docstring(inspect.getdoc(source) or "")
        signature = inspect.signature(function)
        self._returns = signature.return_annotation
        self.schema = self._input_schema(signature, notes)

    def invoke(self, arguments: Json, ctx: Context) -> Any:
        """Convert valid JSON arguments to the parameters' types, and call the function."""
        keywords = {}
        for key, value in arguments.items():
            name, annotation, convert = self._converters[key]
            try:
                keywords[name] = value if type(value) is annotation else convert(value)
            except ValueError as error:
                problem, _, place = str(error).partition(" - at `$")
                raise Invalid(f"Invalid arguments: {key}{place[:-1]}: {problem}") from None
        for name, make_default in self._default_factories.items():
            if name not in keywords:
                keywords[name] = make_default()
        if self._context_parameter:
            keywords[self._context_parameter] = ctx
        return self.function(**keywords)

    def output(self, promised: bool) -> Json:
        """Return the fields of a `Tool` that follow from the return type."""
        try:
            annotation, is_known = self._return_type()
            kinds = types_within(annotation, fields=False)
            if any(mcp_class_name(kind) for kind in kinds if isinstance(kind, type)):
                return {}  # It is content or a whole result, and not data.
            return output_fields(annotation, promised and is_known)
        except (AttributeError, NameError, TypeError):
            return {}

    def _return_type(self) -> tuple[Any, bool]:
        """Return the return type, and whether all its names are known.

        A name that only a type checker imports is read as `Any`.
        """
        unknown: Json = {}
        while True:
            try:
                return self._resolve(self._returns, unknown), not unknown
            except NameError as error:
                if not error.name or error.name in unknown:
                    raise
                unknown[error.name] = Any

    def _input_schema(self, signature: inspect.Signature, notes: dict[str, str]) -> Json:
        properties: Json = {}
        definitions: Json = {}
        required = []
        # What a partial has bound, such as a key or a tenant, is not the model's to see or replace.
        bound = _bound_keywords(self.function)
        for name, parameter in signature.parameters.items():
            if name in bound:
                continue
            try:
                annotation = self._annotation(parameter)
                if annotation is Context:
                    continue
                key, annotation, default = self._unpack_field(name, annotation, parameter.default)
                schema, convert = describe_type(annotation, definitions)
            except (NameError, TypeError, ValueError) as error:
                self.problems.append(f"parameter {name!r}: {error}")
                continue
            if default is not _EMPTY:
                schema |= _stated_default(default)
            elif name not in self._default_factories:
                required.append(key)
            if notes.get(name):
                schema.setdefault("description", notes[name])
            properties[key] = schema
            self._converters[key] = name, annotation, convert
        return inline_root(object_schema(properties, required), definitions)

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"is {parameter.kind.description}, but arguments arrive by name")
        if parameter.name == "self" and parameter.annotation is _EMPTY:
            raise TypeError("register the method of an instance: skill.tool(instance.method)")
        annotation = self._resolve(parameter.annotation)
        if mentions(annotation, (Context,)):
            self._context_parameter = parameter.name
            return Context
        if any(map(_is_foreign_context, (annotation, *get_args(annotation)))):
            raise TypeError("this Context is another library's. Write `from ferrule import Context`")
        for marker in (parameter.default, *types_within(annotation, fields=False)):
            if library := injecting_library(marker):
                raise TypeError(
                    f"nothing here fills in {library}, so the model could set it. Use ctx.state or "
                    "ctx.caller, bind it with functools.partial, or give the whole FastMCP server to Ferrule"
                )
        return annotation

    def _resolve(self, annotation: Any, more_names: Json | None = None) -> Any:
        if annotation is _EMPTY:
            return Any
        if type(annotation) is type:
            return annotation
        # Annotations are resolved one at a time, so that each name that is missing is reported.
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        scope = getattr(underlying(inspect.unwrap(self._source)), "__globals__", {})
        names = {variable.__name__: variable for variable in getattr(self._source, "__type_params__", ())}
        names = _enclosing_names(self._source) | names | (more_names or {})
        return get_type_hints(holder, scope, names, include_extras=True)["it"]

    def _unpack_field(self, name: str, annotation: Any, default: Any) -> tuple[str, Any, Any]:
        """Return a parameter's key, type and default, all of which pydantic's `Field` can set."""
        base = annotation
        metadata: list[Any] = []
        if get_origin(annotation) is Annotated:
            base, *metadata = get_args(annotation)
        fields = [item for item in (*metadata, default) if type(item).__name__ == "FieldInfo"]
        if not fields:
            return name, annotation, default
        from pydantic import Field

        key = name
        metadata = [item for item in metadata if item not in fields]
        if default is fields[-1]:
            default = _EMPTY
        for field in fields:
            notes = {note: getattr(field, note) for note in _FIELD_NOTES if getattr(field, note) is not None}
            metadata += [*field.metadata, Field(**notes)]
            if isinstance(field.validation_alias, str):
                key = field.validation_alias
            elif field.alias:
                key = field.alias
            if not field.is_required() and default is _EMPTY:
                make_default = partial(field.get_default, call_default_factory=True)
                self._default_factories[name] = make_default
                # Any other factory, such as the time, gives a new value for each call.
                if field.default_factory in (None, list, dict, set):
                    default = make_default()
        return key, Annotated[base, *metadata], default


def _stated_default(default: Any) -> Json:
    """Return the `default` keyword, or nothing for a value that JSON lacks, such as infinity."""
    try:
        data = to_data(default)
    except (TypeError, ValueError):
        return {}
    if isinstance(data, float) and not isfinite(data):
        return {}
    return {"default": data}


def _bound_keywords(function: Any) -> set[str]:
    """Return the keywords that a function's partials have bound, also under decorators."""
    function = inspect.unwrap(function, stop=lambda layer: isinstance(layer, partial))
    if not isinstance(function, partial):
        return set()
    return set(function.keywords) | _bound_keywords(function.func)


def _is_foreign_context(annotation: Any) -> bool:
    is_context = getattr(annotation, "__name__", "") == "Context"
    return is_context and annotation.__module__.startswith(("fastmcp.", "mcp."))


def underlying(function: Any) -> Any:
    """Return the function that does the work of a partial or of a callable object."""
    while isinstance(function, partial):
        function = function.func
    is_plain = inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__")
    return function if is_plain else function.__call__


def _enclosing_names(function: Any) -> dict[str, Any]:
    """Return the local names around a nested function, which its postponed annotations may use."""
    outer = getattr(function, "__qualname__", "").rpartition(".<locals>.")[0]
    frame = sys._getframe() if outer else None
    while frame and frame.f_code.co_qualname != outer:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
