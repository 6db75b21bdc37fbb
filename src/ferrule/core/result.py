"""This module defines `Result`, which every call returns."""

from itertools import islice
from typing import Any

from ferrule.core.approval import Approval, ApprovalNeeded
from ferrule.core.content import Content, Part, text_of, to_part, with_text
from ferrule.core.data import Json, as_sequence
from ferrule.core.names import suggest
from ferrule.core.taint import Taint

_REPLACEABLE = (
    *("text", "content", "value", "structured"),
    *("is_error", "refused", "error", "untrusted", "private", "origin", "meta"),
)
NULL = object()
"""A source gives this as a result's `value` to mean None, because `value=None` means that there is none."""


class Result:
    """A Result is the outcome of a call.

    A tool returns one to give several content parts, or to flag a single result as untrusted or private.

    Args:
        content: What the model gets. By default, it is made from `value`.
        value: What a Python caller gets, never truncated. By default, it is the text.
        structured: MCP's structured content. By default, it is made from `value`.
        origin: Where untrusted content came from, for the approval prompts that follow.
        meta: MCP's `_meta`.
    """

    refused = False
    """This is true if the call did not run because it was not permitted."""

    error: BaseException | None = None
    """This is the exception behind an error result, for Python callers. Its text is not masked."""

    taint: Taint = ()
    """These are the taint labels that this result adds to a conversation. The runtime sets them."""

    checksums: dict[str, int] | None = None
    """These checksums of the content, value and structured content show what middleware has changed."""

    original: "Result | None" = None
    """If this result is a truncated or fenced copy, this is the result that it was made from."""

    text_is_data = False
    """This is true if the runtime has just written the text from the structured content. No copy keeps it."""

    def __init__(
        self,
        *content: Content,
        value: Any = None,
        structured: Any = None,
        is_error: bool = False,
        untrusted: bool = False,
        private: bool = False,
        origin: str = "",
        meta: Json | None = None,
    ) -> None:
        self.content: list[Part] = [to_part(item) for item in content]
        self.value = value
        self.structured = structured
        self.is_error = is_error
        self.untrusted = untrusted
        self.private = private
        self.origin = origin
        self.meta = meta

    @property
    def text(self) -> str:
        """Return the text for a model: limited in length, and fenced with delimiters if it is untrusted."""
        return "\n".join(text for text in map(text_of, self.content) if text is not None)

    @property
    def approval(self) -> Approval | None:
        """Return the approval that a refused call waits for. After `runtime.answer`, repeat the call."""
        return self.error.approval if isinstance(self.error, ApprovalNeeded) else None

    @property
    def whole(self) -> "Result":
        """Return this result as it was before it was truncated and fenced."""
        return self.original or self

    def replace(self, **changes: Any) -> "Result":
        """Return a changed copy. `text` replaces the text parts of the content, and keeps the others.

        The content, the value and the structured content are three forms of one answer. Replacing one
        discards the others, which would still show what was removed, and the runtime makes them again.
        """
        for key in changes:
            if key not in _REPLACEABLE:
                raise TypeError(f"Result.replace() has no field {key!r}.{suggest(key, _REPLACEABLE)}")
        if "text" in changes:
            if "content" in changes:
                raise TypeError("Result.replace() takes either text or content.")
            changes["content"] = _with_new_text(self.content, changes.pop("text"))
        if "content" in changes:
            changes["content"] = [to_part(part) for part in as_sequence(changes["content"])]
            if changes["content"] == self.content:  # A redaction that found nothing changes nothing.
                del changes["content"]
        empty_forms: Json = {"content": [], "value": None, "structured": None}
        has_several_forms = self.value is not None or self.structured is not None
        if has_several_forms and changes.keys() & empty_forms.keys():
            changes = empty_forms | changes | {"original": None, "checksums": None}
        return copy_result(self, **changes)

    def __repr__(self) -> str:
        flags = [f", {flag}=True" for flag in ("is_error", "untrusted", "private") if getattr(self, flag)]
        return f"Result({self.text[:200]!r}{''.join(flags)})"


def _with_new_text(content: list[Part], text: str) -> list[Part]:
    """Return content that has this text in place of its own.

    If the number of lines is the same, each part gets its own lines, so a prompt's messages stay apart.
    Otherwise the first part that has text gets all of it.
    """
    old_texts = {index: old for index, old in enumerate(map(text_of, content)) if old is not None}
    if not old_texts:
        return [to_part(text), *content] if text else content
    lines = text.split("\n")
    line_counts = {index: old.count("\n") + 1 for index, old in old_texts.items()}
    if sum(line_counts.values()) != len(lines):
        line_counts = {min(old_texts): len(lines)}
    remaining_lines = iter(lines)
    parts = []
    for index, part in enumerate(content):
        if index in line_counts:
            parts.append(with_text(part, "\n".join(islice(remaining_lines, line_counts[index]))))
        elif index not in old_texts:
            parts.append(part)
    return parts


def copy_result(result: Result, **fields: Any) -> Result:
    """Return a copy with only these fields changed.

    Results are copied and not modified, because a tool may return the same object twice.
    """
    copy = object.__new__(Result)
    copy.__dict__ = result.__dict__ | fields
    copy.text_is_data = False
    return copy
