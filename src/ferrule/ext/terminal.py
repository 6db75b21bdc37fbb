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
_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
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
    while True:
        line = _read("\n".join(["", shown, "", *menu, "> "])) or ""
        typed = line.strip().lower()
        if typed != "v":
            break
        shown = printable(json.dumps(approval.arguments, indent=2, ensure_ascii=False))
    if typed == "yes":
        typed = "y"
    for answer in approval.choices:
        if typed in (answer, _KEYS[answer]):
            return answer
    return None


def answer_in_terminal(question: Question) -> Json | None:
    """Ask a tool's question at the terminal. Pass this function as `runtime.session(answer=...)`.

    The runtime converts what is typed to each field's type.
    """
    print(f"\n{question.message}", file=sys.stderr)
    answers: Json = {}
    for name, field in question.schema.get("properties", {}).items():
        label = field.get("description") or field.get("title") or name
        typed = _read(f"  {label} ({_hint(field)}): ")
        if typed is None:
            return None
        if typed:
            answers[name] = _parse(typed, field["type"])
    return answers


def _hint(field: Json) -> str:
    if field.get("enum"):
        return "/".join(field["enum"])
    if field["type"] == "boolean":
        return "y/n"
    return str(field["type"])


def _parse(typed: str, type_name: str) -> object:
    if type_name == "boolean":
        return _BOOLEANS.get(typed.strip().lower(), typed)
    if type_name == "array":
        return [item.strip() for item in typed.split(",")]
    return typed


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
