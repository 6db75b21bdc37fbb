"""What a call gives back."""

from typing import Any

from ferrule.core.content import Content, Part, text_of, to_part
from ferrule.core.data import Json


class Result:
    """The outcome of a call. A tool returns one to give several parts, or to mark a single result.

    Args:
        content: What the model gets. Left out, it is made from `value`.
        value: What a Python caller gets, always whole. Left out, it is the text.
        structured: MCP's structured content. Left out, it is made from `value`.
        origin: Where untrusted content came from, for the approval prompts that follow.
        meta: MCP's `_meta`.
    """

    refused = False
    """The call did not run, because it was not permitted."""

    error: BaseException | None = None
    """The exception behind an error result, for Python callers. Its text is not masked."""

    _whole: "Result | None" = None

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
        self.content: list[Part] = [*map(to_part, content)]
        self.value = value
        self.structured = structured
        self.is_error = is_error
        self.untrusted = untrusted
        self.private = private
        self.origin = origin
        self.meta = meta

    @property
    def text(self) -> str:
        """The text as a model should see it: bounded, and fenced if untrusted."""
        return "\n".join(text for text in map(text_of, self.content) if text is not None)

    @property
    def whole(self) -> "Result":
        """This result before it was bounded and fenced."""
        return self._whole or self

    def replace(self, **changes: Any) -> "Result":
        """A changed copy. The runtime never alters a result, since a tool may return the same one twice."""
        changed = object.__new__(Result)
        changed.__dict__ = self.__dict__ | changes
        return changed

    def __repr__(self) -> str:
        flags = [f", {flag}=True" for flag in ("is_error", "untrusted", "private") if getattr(self, flag)]
        return f"Result({self.text[:200]!r}{''.join(flags)})"
