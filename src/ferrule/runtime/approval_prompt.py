"""Write the prompt for an approval: what will happen, why it is needed, and what each answer allows."""

import re
from collections.abc import Iterator
from inspect import signature
from typing import Any

from msgspec.json import encode

from ferrule.core.approval import Answer, Approval
from ferrule.core.data import to_data
from ferrule.core.verdict import Verdict
from ferrule.policy.grants import Grant, answers_for, describe_grant, grant_for
from ferrule.runtime.call import Call

LINE_LENGTH = 100
MAX_CONTENT_CHARACTERS = 1200
MAX_CONTENT_LINES = 20
"""A prompt shows this much of a text that only fills what the call acts on, such as a file's content."""
MAX_VALUE_CHARACTERS = 10_000
"""A prompt shows this much of any other value."""

# Terminal escapes, direction overrides and invisible characters could make a prompt show another call.
_DISGUISES = re.compile(
    "[\0-\b\v-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]"
)
_PADDING = re.compile(r"\s{200,}|\n(?:[^\S\n]*+\n){5,}")


def approval_for(call: Call, verdict: Verdict, required: Grant) -> Approval:
    can_grant_tool = not call.tool.subject or required.scopes is not None
    answers = answers_for(verdict, can_grant_tool, call.client.can_forget_taint())
    return Approval(
        tool=call.name,
        arguments=to_data(call.arguments),
        description=printable(_describe(call)),
        reason=printable(verdict.reason),
        tainted=verdict.step == "taint",
        choices={answer: printable(_label(answer, required)) for answer in answers},
    )


def printable(text: str) -> str:
    """Return the text with its control characters and invisible characters written as escapes."""
    return _DISGUISES.sub(lambda match: ascii(match[0])[1:-1], text)


def _label(answer: Answer, required: Grant) -> str:
    if answer == "no":
        return "No"
    if answer == "once":
        return "Yes, once"
    if answer == "conversation":
        return "Yes, and this exact call again in this conversation"
    if answer == "new_conversation":
        return "This is a new conversation: forget what was read"
    what = describe_grant(grant_for(answer, required)).replace("\n", "\\n")
    if answer in ("tool", "skill"):
        return f"Yes to {what}, in this conversation"
    if required.taint_sources:
        return f"Yes to {what}, from now on (other conversations still ask after untrusted input)"
    return f"Yes to {what}, from now on"


def _describe(call: Call) -> str:
    tool = call.tool
    if tool.describe:
        parameter_count = len(signature(tool.describe).parameters)
        arguments = (tool.defaults | call.arguments, call.context)[:parameter_count]
        return _without_padding(str(tool.describe(*arguments)))  # type: ignore[arg-type]
    if not call.arguments:
        return tool.name
    listing = ", ".join(f"{_as_name(name)}={_as_json(value)}" for name, value in call.arguments.items())
    if len(listing) <= LINE_LENGTH:
        return f"{tool.name}({listing})"
    # A text is mere content only if the tool has said what it acts on, and cannot send the text anywhere.
    has_content = isinstance(tool.subject, str) and not tool.flag_value(tool.open_world, call.arguments)
    lines = [f"{tool.name} with:"]
    # Short arguments come first, and each is cut by itself, so that none pushes another out of sight.
    for name, value in sorted(call.arguments.items(), key=lambda item: _is_long(item[1])):
        lines += _lay_out(name, value, is_content=has_content and name != tool.subject)
    return "\n".join(lines) + "\n"


def _lay_out(name: str, value: Any, is_content: bool) -> Iterator[str]:
    """Yield an argument's lines. The bar keeps a line of its text from passing for one of the prompt."""
    if not _is_long(value):
        yield f"  {_as_name(name)}: {_as_json(value)}"
        return
    text = _without_padding(value if isinstance(value, str) else "\n".join(_leaves("", value)))
    if is_content:
        text = _shortened(_fewer_lines(text), MAX_CONTENT_CHARACTERS)
    yield f"  {_as_name(name)}:"
    for line in _shortened(text, MAX_VALUE_CHARACTERS).split("\n"):
        yield f"    | {line}"


def _leaves(path: str, value: Any) -> Iterator[str]:
    """Yield a line for each short part of nested data, such as `[0].oldText: "Teh"`."""
    if isinstance(value, dict) and _is_long(value):
        for key, item in value.items():
            yield from _leaves(f"{path}.{_as_name(key)}".removeprefix("."), item)
    elif isinstance(value, list) and _is_long(value):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        yield f"{path}: {_as_json(value)}" if path else _as_json(value)


def _fewer_lines(text: str) -> str:
    lines = text.split("\n")
    if len(lines) <= MAX_CONTENT_LINES:
        return text
    half = MAX_CONTENT_LINES // 2
    gap = f"[{len(lines) - MAX_CONTENT_LINES:,} lines NOT SHOWN]"
    return "\n".join([*lines[:half], gap, *lines[-half:]])


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - limit:,} characters NOT SHOWN] {text[-half:]}"


def _without_padding(text: str) -> str:
    def note(match: re.Match[str]) -> str:
        gap = "\n" if "\n" in match[0] else " "
        return f"{gap}[{len(match[0]):,} blank characters]{gap}"

    return _PADDING.sub(note, text)


def _is_long(value: Any) -> bool:
    return len(encode(value)) > LINE_LENGTH


def _as_json(value: Any) -> str:
    return encode(value).decode()


def _as_name(name: str) -> str:
    """Return an argument's name, quoted if it is odd, since the model chooses the names of extra ones."""
    if name.isidentifier() and len(name) <= LINE_LENGTH:
        return name
    return _as_json(_shortened(name, LINE_LENGTH))
