"""This module describes a call that waits for a person's approval, and the possible answers."""

from typing import Literal

from msgspec import Struct, field

from ferrule.core.data import Json
from ferrule.core.errors import Refused

Answer = Literal[
    "no", "once", "conversation", "tool", "skill", "tool_always", "skill_always", "new_conversation", "trust"
]
"""An Answer says how far a person's approval reaches.

once, conversation           This call; or this exact call, for the rest of the conversation.
tool, skill                  Any call of this tool or skill, for the rest of the conversation.
tool_always, skill_always    The same, saved for later conversations.
new_conversation             The model's context is new, so forget the conversation's taint and grants.
trust                        This call, and remove the taint of the files that caused the prompt.
"""


class Approval(Struct, frozen=True):
    """An Approval is a call that waits for a person. It is plain data, and can be stored."""

    tool: str
    arguments: Json
    description: str
    """This tells a person what the call will do."""
    reason: str
    tainted: bool = False
    """This is true if the reason for asking is that the conversation has read untrusted input."""
    choices: dict[Answer, str] = field(default_factory=lambda: {"no": "No", "once": "Yes, once"})
    """This maps each answer on offer to a description of what it allows."""
    id: str = ""
    """`runtime.answer` and `ferrule approve` take this id. Only an approval kept in a store has one."""

    @property
    def text(self) -> str:
        """Return the text of the prompt, without the choices."""
        is_one_line = "\n" not in self.description
        # After a diff or a script, a question mark would look like part of it.
        what = f"{self.description}?" if is_one_line else self.description.rstrip("\n")
        return f"Allow {what}\n\nWhy you are asked: {self.reason}"


class ApprovalNeeded(Refused):
    """A call needs approval and nobody can be asked now. It runs if it is made again after a yes."""

    def __init__(self, message: str, approval: Approval | None = None) -> None:
        super().__init__(message)
        self.approval = approval
