"""This module turns exceptions into error results that hold no secrets."""

import os
from contextvars import ContextVar

from ferrule.core.context import Context
from ferrule.core.errors import Refused, ToolError
from ferrule.core.masking import log, mask
from ferrule.core.result import Result

HIDES_EXCEPTIONS = ContextVar("HIDES_EXCEPTIONS", default=False)
"""This is true for a remote caller. An unexpected exception may show others' data, so it is only logged."""


def error_result(error: BaseException, tool_name: str = "") -> Result:
    """Return the result that tells a model about an error. An unexpected error is also logged."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ToolError):
        text = str(error)
    elif HIDES_EXCEPTIONS.get():
        reference = os.urandom(6).hex()
        log.error("%s failed (reference %s)", tool_name, reference, exc_info=error)
        text = f"{tool_name} failed with an unexpected error. The server's log has it as {reference}."
    else:
        log.error("%s failed", tool_name, exc_info=error)
        text = f"{tool_name} failed: {_describe(error)}"
    result = Result(mask(text), is_error=True)
    result.value = result.text
    result.error = error
    result.refused = isinstance(error, Refused)
    return result


def withheld(tool_name: str, cause: ToolError) -> ToolError:
    """Return the error for a call that ran, but whose result cannot safely be shown."""
    return ToolError(f"{tool_name} ran, but its result is withheld. {cause}")


def _describe(error: BaseException) -> str:
    if isinstance(error, AttributeError) and Context in type(error.obj).__mro__:
        members = ", ".join(name for name in dir(Context) if not name.startswith("_"))
        return f"a Context has no {error.name!r}. It has {members}."
    return f"{type(error).__name__}: {error}"
