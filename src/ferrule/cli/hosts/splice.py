"""This module sets or removes one value in JSON, YAML or TOML text, and leaves the rest unchanged.

Each function raises `ValueError` for text that it cannot edit.
"""

import json
import re
from collections.abc import Sequence
from textwrap import indent
from typing import Any

from ferrule.sources.documents import without_comments, without_trailing_commas

_SEPARATORS = re.compile(r"[\s,:]*")


def set_in_json(text: str, keys: Sequence[str], value: Any) -> str:
    _, plain_json = _without_extensions(text)
    if not plain_json.strip():
        empty_object = "\n{}\n" if text.strip() else "{}\n"
        text += empty_object
        plain_json += empty_object
    first_indented_key = re.search(r'^([ \t]+)"', plain_json, re.MULTILINE)
    step = first_indented_key[1] if first_indented_key else "  "
    start, end = plain_json.index("{"), len(plain_json)
    for depth, key in enumerate(keys):
        if plain_json[start] != "{":
            return text[:start] + _json(_nested(keys[depth:], value), step, depth) + text[end:]
        members = _members(plain_json, start)
        if key not in members:
            member = f"{json.dumps(key)}: {_json(_nested(keys[depth + 1 :], value), step, depth + 1)}"
            ending = "," if members else f"\n{step * depth}"
            return f"{text[: start + 1]}\n{step * (depth + 1)}{member}{ending}{text[start + 1 :]}"
        start, end = members[key]
    return text[:start] + _json(value, step, len(keys)) + text[end:]


def remove_in_json(text: str, keys: Sequence[str]) -> str:
    """Remove a member and its comma, and keep the comments around it."""
    with_commas, plain_json = _without_extensions(text)
    parent = plain_json.index("{")
    for key in keys[:-1]:
        parent = _members(plain_json, parent)[key][0]
    members = _members(plain_json, parent)
    value_start, end = members[keys[-1]]
    previous_end = max((span[1] for span in members.values() if span[1] < value_start), default=parent + 1)
    start = _next_token(plain_json, previous_end)
    before, after = text[:start], text[end:]
    if "," in with_commas[end : _next_token(plain_json, end)]:
        comma = with_commas.index(",", end)
        after = text[end:comma] + text[comma + 1 :]
    elif "," in with_commas[previous_end:start]:
        comma = with_commas.index(",", previous_end)
        before = text[:comma] + text[comma + 1 : start]
    # The member had its own lines, so the blank line that it leaves is removed.
    if before.rstrip(" \t").endswith("\n") and after.lstrip(" \t").startswith("\n"):
        return before.rstrip(" \t") + after.lstrip(" \t")[1:]
    return before + after


def _without_extensions(text: str) -> tuple[str, str]:
    """Return JSON text without its comments, and also without its trailing commas. Positions are kept."""
    try:
        json.loads(text)  # Claude Code's file can be megabytes of plain JSON, which needs no search.
    except ValueError:
        with_commas = without_comments(text)
        return with_commas, without_trailing_commas(with_commas)
    return text, text


def _members(plain_json: str, object_start: int) -> dict[str, tuple[int, int]]:
    """Return the start and end position of each value in an object, by key."""
    decode = json.JSONDecoder().raw_decode
    members = {}
    position = _next_token(plain_json, object_start + 1)
    while plain_json[position] != "}":
        key, key_end = decode(plain_json, position)
        start = _next_token(plain_json, key_end)
        _, end = decode(plain_json, start)
        members[key] = start, end
        position = _next_token(plain_json, end)
    return members


def _next_token(plain_json: str, position: int) -> int:
    separators = _SEPARATORS.match(plain_json, position)
    return separators.end() if separators else position


def _json(value: Any, step: str, depth: int) -> str:
    return json.dumps(value, indent=step, ensure_ascii=False).replace("\n", "\n" + step * depth)


def set_in_yaml(text: str, keys: Sequence[str], value: Any) -> str:
    import yaml

    if text and not text.endswith("\n"):
        text += "\n"
    key_node = None
    node: Any = _yaml_nodes(text)
    keys = list(keys)
    while keys and isinstance(node, yaml.MappingNode):
        pairs = [pair for pair in node.value if pair[0].value == keys[0]]
        if not pairs:
            break
        key_node, node = pairs[-1]
        del keys[0]
    new = _nested(keys, value)

    class Dumper(yaml.SafeDumper):
        """This Dumper also quotes text that only YAML 1.2 reads as a number, such as 1e3."""

    Dumper.add_implicit_resolver("!number", re.compile(r"[-+.\d]+[eo.][-+\d]+$", re.I), None)
    block = yaml.dump(new, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=10_000)
    flow = json.dumps(new, ensure_ascii=False)
    is_insertion = bool(keys) and isinstance(node, yaml.MappingNode)
    if is_insertion and node.flow_style:
        position = text.index("{", node.start_mark.index) + 1
        separator = ", " if node.value else ""
        return text[:position] + flow[1:-1] + separator + text[position:]
    if key_node is None:
        return text + block
    if is_insertion:
        position = text.index("\n", key_node.end_mark.index) + 1
        first_key, _ = node.value[0]
        return text[:position] + indent(block, " " * first_key.start_mark.column) + text[position:]
    written = f" {flow}"
    if keys:
        written = "\n" + indent(block, " " * (key_node.start_mark.column + 2)).rstrip()
    return f"{text[: key_node.end_mark.index]}:{written}{text[_end_of(node) :]}"


def remove_in_yaml(text: str, keys: Sequence[str]) -> str:

    node: Any = _yaml_nodes(text)
    for key in keys:
        parent = node
        pairs = [pair for pair in parent.value if pair[0].value == key]
        if not pairs:  # The key comes from a `<<` merge, and cannot be removed here.
            return text
        if len(pairs) > 1:
            raise ValueError(f"{key} is given twice")
        key_node, node = pairs[0]
    before, after = text[: key_node.start_mark.index], text[_end_of(node) :]
    if parent.flow_style:
        return before + re.sub(r"^\s*,", "", after)
    return before.rstrip(" ") + after.partition("\n")[2]


def _yaml_nodes(text: str) -> Any:
    import yaml

    try:
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:  # This parser refuses some YAML 1.2, such as an anchor that is reused.
        raise ValueError(str(error)) from None


def _end_of(node: Any) -> int:
    """Return the position where a node ends. PyYAML puts a block's end past the comments after it."""
    import yaml

    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def set_in_toml(text: str, keys: Sequence[str], value: Any) -> str:
    import tomlkit

    document = tomlkit.parse(text)
    table: Any = document
    keys = list(keys)
    while len(keys) > 1 and keys[0] in table:
        table = table[keys.pop(0)]
    table[keys[0]] = _nested(keys[1:], value)
    return tomlkit.dumps(document)


def remove_in_toml(text: str, keys: Sequence[str]) -> str:
    import tomlkit

    document = tomlkit.parse(text)
    table: Any = document
    for key in keys[:-1]:
        table = table[key]
    del table[keys[-1]]
    # tomlkit also removes the comments above the next table, so they are put back.
    old = text.splitlines(keepends=True)
    new = tomlkit.dumps(document).splitlines(keepends=True)
    start = 0
    while start < min(len(old), len(new)) and old[start] == new[start]:
        start += 1
    removed = old[start : start + len(old) - len(new)]
    comments = ""
    while removed and removed[-1].lstrip()[:1] in ("#", ""):
        comments = removed.pop() + comments
    return "".join([*new[:start], comments.lstrip(), *new[start:]])


def _nested(keys: Sequence[str], value: Any) -> Any:
    return {keys[0]: _nested(keys[1:], value)} if keys else value
