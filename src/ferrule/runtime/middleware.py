"""This module stacks middleware, and keeps the results that it returns consistent and tainted."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import msgspec

from ferrule.core.data import Json, as_table, to_data
from ferrule.core.render import to_result
from ferrule.core.result import Result, copy_result
from ferrule.core.taint import Taint
from ferrule.core.tool import Tool
from ferrule.runtime.call import Call, CallNext, Middleware
from ferrule.runtime.errors import error_result
from ferrule.runtime.taint import add_taint, may_be_tainted, with_call_taint

_EMPTY_FORMS: Json = {"content": [], "value": None, "structured": None}


def build_middleware_stack(middleware: Sequence[Middleware], innermost: CallNext) -> CallNext:
    """Return one function that runs the middleware round `innermost`. The first listed is the outermost."""
    stack = innermost
    for layer in reversed(middleware):
        stack = partial(_call_layer, layer, stack)
    return stack


async def _call_layer(layer: Middleware, call_next: CallNext, call: Call) -> Result:
    return await layer(call, call_next)


def with_result_checks(middleware: Middleware) -> Middleware:
    """Wrap a user's middleware, so that it can neither drop taint nor redact only one form of a result."""

    async def run(call: Call, call_next: CallNext) -> Result:
        inner_taint: Taint = ()
        inner_checksums = None

        async def observed_next(next_call: Call) -> Result:
            nonlocal inner_taint, inner_checksums
            inner = await call_next(next_call)
            inner_taint += inner.taint
            inner_checksums = inner.checksums
            return inner

        try:
            returned = await middleware(call, observed_next)
            if not isinstance(returned, Result):
                raise TypeError(f"middleware returned {type(returned).__name__}, not a Result")
            result = await call.compute(_reconcile, call.tool, returned, inner_checksums)
        except (Exception, SystemExit) as error:
            result = error_result(error, call.name)
        return await call.compute(prepare_for_middleware, call, add_taint(result, inner_taint))

    return run


def prepare_for_middleware(call: Call, result: Result) -> Result:
    """Return a result with its taint, which a cache then keeps, and with checksums that reveal a change."""
    if may_be_tainted(call, result):
        result = with_call_taint(call, result)
    return copy_result(result, checksums=_checksums(result))


def _reconcile(tool: Tool, result: Result, inner_checksums: dict[str, int] | None) -> Result:
    """Where middleware changed one form of a result, rebuild the other forms from that one."""
    before = result.checksums or inner_checksums
    if before:
        after = _checksums(result)
        if after == before:
            return result
        changed = {form for form in _EMPTY_FORMS if after[form] != before[form]}
        if result.checksums is None:  # In a new result, a form that is left out has not been changed.
            changed = {form for form in changed if after[form] != checksum(_EMPTY_FORMS[form])}
        if changed:
            stale = {form: copy(empty) for form, empty in _EMPTY_FORMS.items() if form not in changed}
            result = copy_result(result, **stale)
    if result.value is None and result.structured is None:
        wrapped = {"result": result.text}  # This is how MCP's libraries give a string as structured content.
        is_one_value = as_table(as_table(tool.output_schema).get("properties")).keys() == wrapped.keys()
        if is_one_value and not result.is_error and tool.output_validator.is_valid(wrapped):
            return copy_result(
                result, value=result.text if tool.wraps_output else wrapped, structured=wrapped
            )
        # A client accepts only an error without the structured content that the tool has promised.
        is_error = result.is_error or bool(tool.output_schema)
        return copy_result(result, value=result.text, is_error=is_error)
    return to_result(tool, result)


def _checksums(result: Result) -> dict[str, int]:
    return {form: checksum(getattr(result, form)) for form in _EMPTY_FORMS}


def checksum(value: Any) -> int:
    """Return a number that changes when a value does, also when that is changed in place."""
    if isinstance(value, str):  # A string remembers its hash, and each page of a file has the same value.
        return hash(value)
    try:
        return hash(msgspec.json.encode(to_data(value)))
    except (TypeError, ValueError):
        return id(value)
