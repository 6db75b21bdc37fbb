"""Ask for approvals and answers at a terminal. Prompts go to stderr, since stdout is for data."""

import json
import sys

from ferrule.core.data import Json
from ferrule.runtime.approval_prompt import printable
from ferrule.runtime.callbacks import Answer, Approval, Question

_KEYS: dict[Answer, str] = {
    "no": "n",
    "once": "y",
    "conversation": "a",
    "tool": "t",
    "skill": "s",
    "tool_always": "ta",
    "skill_always": "sa",
    "new_conversation": "r",
    "trust": "f",
}
_BOOLEANS = dict.fromkeys(("y", "yes", "true"), True) | dict.fromkeys(("n", "no", "false"), False)
_has_asked = False


def approve_in_terminal(approval: Approval) -> Answer:
    """Ask for approval at the terminal. Pass this function as `runtime.session(approve=...)`.

    Any input other than a listed key or answer counts as no.
    """
    return choose_in_terminal(approval) or "no"


def choose_in_terminal(approval: Approval) -> Answer | None:
    """Return the answer that the person types, or None if what they type is not one."""
    _drop_stray_keys()
    menu = [f"  {_KEYS[answer]:2} {label}" for answer, label in approval.choices.items()]
    if "NOT SHOWN]" in approval.description:
        menu.append("  v  View the whole arguments")
    shown = approval.text
    while (typed := (_read("\n".join(["", shown, "", *menu, "> "])) or "").strip().lower()) == "v":
        shown = printable(json.dumps(approval.arguments, indent=2, ensure_ascii=False))
    for answer in approval.choices:
        if typed.replace("yes", "y") in (answer, _KEYS[answer]):
            return answer
    return None


def answer_in_terminal(question: Question) -> Json | None:
    """Ask a tool's question at the terminal. Pass this function as `runtime.session(answer=...)`.

    The runtime converts what is typed to each field's type.
    """
    print(f"\n{question.message}", file=sys.stderr)
    answers: Json = {}
    for name, field in question.schema.get("properties", {}).items():
        hint = "/".join(field.get("enum", ["y", "n"] * (field["type"] == "boolean"))) or field["type"]
        typed = _read(f"  {field.get('description') or field.get('title') or name} ({hint}): ")
        if typed is None:
            return None
        if typed.strip() and field["type"] == "boolean":
            answers[name] = _BOOLEANS.get(typed.strip().lower(), typed)
        elif typed:
            answers[name] = [each.strip() for each in typed.split(",")] if field["type"] == "array" else typed
    return answers


def _drop_stray_keys() -> None:
    """Discard pending input, so that an answer typed twice cannot approve the next call unseen."""
    global _has_asked
    if _has_asked and sys.stdin.isatty():
        if sys.platform == "win32":
            import msvcrt

            while msvcrt.kbhit():
                msvcrt.getwch()
        else:
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)
    _has_asked = True


def _read(prompt: str) -> str | None:
    print(prompt, end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.rstrip("\r\n") if line else None
