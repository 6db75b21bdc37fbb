"""Analyse a script's source, to find mistakes before it runs and the literals at each call site."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, chain, islice

from ferrule.core.data import Json, as_sequence, to_data
from ferrule.core.errors import Invalid
from ferrule.core.names import suggest
from ferrule.core.verdict import Caller
from ferrule.ext.code.functions import BUILTINS, Function, Functions
from ferrule.ext.code.imports import with_script_re

Span = tuple[int, int]
"""A Span is the start and end of an expression, as offsets into a script's UTF-8 bytes."""

MAX_PROBLEMS = 10
_OPEN_SCHEMA_KEYWORDS = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
_AWAIT = re.compile(rb"await +")
_SYNCHRONOUS_NODES = (ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp, ast.JoinedStr)
"""An `await` inside one of these is an error, or means something else, so it is left as it is written."""


class Source:
    """A Source is a parsed script. The constructor raises `Invalid` for a syntax error."""

    def __init__(self, code: str) -> None:
        self._tree = _parse(code)
        self._nodes = list(ast.walk(self._tree))
        self.code = with_script_re(code, self._nodes)
        if self.code != code:
            self._tree = _parse(self.code)
            self._nodes = list(ast.walk(self._tree))
        self._names_used = [node for node in self._nodes if isinstance(node, ast.Name)]
        self._names_bound = {name for node in self._nodes for name in _names_bound_by(node)}
        lines = self.code.encode().splitlines(keepends=True)
        self._line_starts = [0, *accumulate(map(len, lines))]
        self._calls: dict[Span, ast.Call] = {}
        for node in self._nodes:
            if isinstance(node, ast.Call):
                self._calls[self._span(node)] = node
            elif isinstance(node, ast.Await) and isinstance(node.value, ast.Call):
                self._calls[self._span(node)] = node.value  # `with_blocking_calls` moves the call to here.
        self.runs_other_code = any(node.id in ("exec", "eval") for node in self._names_used)
        """This is true if the script may run code that is not in its own text."""
        self._has_unseen_names = self.runs_other_code or "*" in self._names_bound  # As in `from x import *`.

    def normalized(self) -> str:
        """Return a form of the script that does not depend on its spacing, comments or style of quotes."""
        try:
            return ast.unparse(self._tree)
        except (RecursionError, ValueError):  # It nests too deeply, or has an integer too long to write.
            return self.code.strip()

    def check(self, functions: Functions, caller: Caller) -> None:
        """Raise `Invalid` if the script names a tool or a parameter that does not exist."""
        found = chain(self._undefined_names(functions, caller), self._wrong_calls(functions, caller))
        problems = [f"Line {line}: {problem}" for line, problem in islice(found, MAX_PROBLEMS)]
        if problems:
            raise Invalid("\n".join(["Nothing ran.", *problems]))

    def line(self, span: Span | None) -> int | None:
        call = self._calls.get(span) if span else None
        return call.lineno if call else None

    def text_of_line(self, number: int) -> str:
        """Return a line as the interpreter counts them, which is by line feeds alone."""
        lines = self.code.split("\n")
        return lines[number - 1].strip() if 1 <= number <= len(lines) else ""

    def literals(self, span: Span | None, name: str, keywords: Json) -> Json | None:
        """Return the arguments of a call that are written as literals at its call site.

        Return None unless the source there calls exactly that function with exactly those keywords. An alias,
        a shadowed name, a `partial` or `**keywords` therefore proves nothing, and no assignment has to be
        traced.
        """
        call = self._calls.get(span) if span else None
        if call is None or call.args or not isinstance(call.func, ast.Name) or call.func.id != name:
            return None
        written = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        if len(written) < len(call.keywords) or written.keys() != keywords.keys():
            return None
        literals = {}
        for keyword, node in written.items():
            with suppress(ValueError, TypeError, RecursionError):
                if to_data(ast.literal_eval(node)) == to_data(keywords[keyword]):
                    literals[keyword] = keywords[keyword]
        return literals

    def with_blocking_calls(self, find: Callable[[str], Function | None]) -> str | None:
        """Return the code with each `await tool(...)` as `tool      (...)`, which moves nothing else.

        The interpreter needs two round trips to its process for an awaited call, but one for a blocking call.
        Either all of a script's calls block or none does. So this returns None if the script imports asyncio,
        or if it uses a tool's name in any other way, even for a variable of its own.
        """
        if self._has_unseen_names or any(map(_imports_asyncio, self._nodes)):
            return None
        tool_names = set(filter(find, {name.id for name in self._names_used}))
        if tool_names & self._names_bound:
            return None
        awaits = _awaits_of_calls(self._tree)
        code = bytearray(self.code.encode())
        for name in self._names_used:
            if name.id not in tool_names:
                continue
            if name not in awaits:
                return None
            start, _ = self._span(awaits[name])
            name_start, name_end = self._span(name)
            if not _AWAIT.fullmatch(code, start, name_start):
                return None
            code[start:name_end] = code[name_start:name_end].ljust(name_end - start)
        return code.decode()

    def _undefined_names(self, functions: Functions, caller: Caller) -> Iterator[tuple[int, str]]:
        if self._has_unseen_names:
            return
        known = set(BUILTINS | self._names_bound)
        for node in self._names_used:
            if node.id not in known and not functions.get(node.id, caller):
                hint = functions.suggest(node.id, caller) or " Import it, or find a tool with search_tools."
                known.add(node.id)
                yield node.lineno, f"{node.id[:100]} is not defined, and is not a tool.{hint}"

    def _wrong_calls(self, functions: Functions, caller: Caller) -> Iterator[tuple[int, str]]:
        statements = {node.value for node in self._nodes if isinstance(node, ast.Expr)}
        awaited = {node.value for node in self._nodes if isinstance(node, ast.Await)}
        own_coroutines = {node.name for node in self._nodes if isinstance(node, ast.AsyncFunctionDef)}
        for call in self._nodes:
            if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
                continue
            name = call.func.id
            if name in self._names_bound:
                if call in statements and name in own_coroutines:
                    yield call.lineno, f"write `await` before {name}(...)."
                continue
            function = functions.get(name, caller)
            if function:
                if call in statements:
                    yield call.lineno, f"write `await` before {name}(...)."
                for problem in _argument_problems(call, function):
                    yield call.lineno, problem
            elif call in awaited:
                renamed = functions.for_tool(name, caller)
                if renamed:
                    yield call.lineno, f"{name} is Python's own. The tool is {renamed.name}."

    def _span(self, node: ast.expr) -> Span:
        assert node.end_lineno is not None and node.end_col_offset is not None
        start = self._line_starts[node.lineno - 1] + node.col_offset
        return start, self._line_starts[node.end_lineno - 1] + node.end_col_offset


def _parse(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # An escape such as "\d" warns, but works as intended.
            return ast.parse(code)
    except SyntaxError as error:
        problem = f"Line {error.lineno or 1}: SyntaxError: {error.msg}"
        if error.msg.startswith("f-string"):  # Python 3.11 rejects f-strings that later versions accept.
            problem += ". Inside its braces, use the other kind of quote and no backslash."
        raise Invalid(f"Nothing ran.\n{problem}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        reason = str(error) or "it nests too deep"
        raise Invalid(f"Nothing ran. The script cannot be parsed: {reason}") from None


def _imports_asyncio(node: ast.AST) -> bool:
    match node:
        case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
            return name.partition(".")[0] == "asyncio"
    return False


def _awaits_of_calls(tree: ast.Module) -> dict[ast.expr, ast.Await]:
    """Return each `await function(...)` of a script, keyed by the node of its function."""
    awaits = {}
    annotations: set[ast.AST | None] = set()
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if node in annotations:  # An `await` is an error there, which has to stay one.
            continue
        annotations.update(getattr(node, field, None) for field in ("annotation", "returns"))
        if isinstance(node, ast.Await) and isinstance(node.value, ast.Call):
            awaits[node.value.func] = node
        if not isinstance(node, _SYNCHRONOUS_NODES):
            pending.extend(ast.iter_child_nodes(node))
    return awaits


def _names_bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return [name]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.alias(name=name, asname=alias):
            return [alias or name.partition(".")[0]]
        case ast.ExceptHandler(name=str(name)) | ast.MatchMapping(rest=str(name)):
            return [name]
        case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            return [name]
    return []


def _argument_problems(call: ast.Call, function: Function) -> Iterator[str]:
    schema, parameters = function.tool.schema, function.parameters
    if call.args:
        yield keywords_only(function)
        return
    given = [keyword.arg for keyword in call.keywords if keyword.arg]
    takes_any_name = any(schema.get(keyword, False) is not False for keyword in _OPEN_SCHEMA_KEYWORDS)
    is_undescribed = "properties" not in schema and "additionalProperties" not in schema
    unknown = [name for name in given if name not in parameters and name not in parameters.values()]
    if unknown and not (takes_any_name or is_undescribed):
        for name in unknown:
            hint = suggest(name, parameters) or f" It has {', '.join(parameters)[:300] or 'none'}."
            yield f"{function.name} has no parameter {name[:100]!r}.{hint}"
    elif len(given) == len(call.keywords):  # Otherwise a `**mapping` may hold the required ones.
        required = as_sequence(schema.get("required"))
        for keyword, name in parameters.items():
            if name in required and keyword not in given and name not in given:
                yield f"{function.name} needs the argument {keyword!r}."


def keywords_only(function: Function) -> str:
    example = next(iter(function.parameters), "name")
    return f"{function.name} takes only keyword arguments, as in {function.name}({example}=...)."
