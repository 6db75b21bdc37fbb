"""This module sets or removes values in JSON, YAML or TOML text, and leaves the rest unchanged.

Each function makes many changes in one pass, and raises `ValueError` for text that it cannot edit.
Changes that depend on each other may give wrong text, so the caller checks the result.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from textwrap import indent
from typing import Any, NamedTuple

from ferrule.sources.documents import without_comments, without_trailing_commas

KeyPath = tuple[str, ...]
"""A KeyPath holds the keys that lead from the top of a document to one value."""

_SEPARATORS = re.compile(r"[\s,:]*")
_REST_OF_LINE = re.compile(r"[ \t]*,?[ \t]*\n")
_COMMA = re.compile(r"\s*,")


class _Splice(NamedTuple):
    """A _Splice replaces the text from `start` to `end`."""

    start: int
    end: int
    text: str = ""


def _spliced(text: str, splices: list[_Splice]) -> str:
    """Return the text with all the splices made. Those that start at one position keep their order."""
    pieces = []
    position = 0
    for splice in sorted(splices, key=lambda splice: splice.start):
        pieces += [text[position : splice.start], splice.text]
        position = max(position, splice.end)
    return "".join([*pieces, text[position:]])


class _Member(NamedTuple):
    """A _Member holds the positions of one key and its value in JSON text."""

    key_start: int
    value_start: int
    end: int


def set_in_json(text: str, values: Mapping[KeyPath, Any]) -> str:
    _, plain_json = _without_extensions(text)
    if not plain_json.strip():
        empty_object = "\n{}\n" if text.strip() else "{}\n"
        text += empty_object
        plain_json += empty_object
    first_indented_key = re.search(r'^([ \t]+)"', plain_json, re.MULTILINE)
    indentation = first_indented_key[1] if first_indented_key else "  "
    members_at = cache(lambda start: _members(plain_json, start))
    splices = []
    new_lines: dict[tuple[int, int], list[str]] = {}  # The key is an object's position and its depth.
    for keys, value in values.items():
        start, end = plain_json.index("{"), len(plain_json)
        depth = 0
        while depth < len(keys) and plain_json[start] == "{" and keys[depth] in members_at(start):
            _, start, end = members_at(start)[keys[depth]]
            depth += 1
        if depth < len(keys) and plain_json[start] == "{":
            written = _json(_nested(keys[depth + 1 :], value), indentation, depth + 1)
            line = f"\n{indentation * (depth + 1)}{json.dumps(keys[depth])}: {written}"
            new_lines.setdefault((start, depth), []).append(line)
        else:
            splices.append(_Splice(start, end, _json(_nested(keys[depth:], value), indentation, depth)))
    for (start, depth), lines in new_lines.items():
        ending = "," if members_at(start) else f"\n{indentation * depth}"
        splices.append(_Splice(start + 1, start + 1, ",".join(lines) + ending))
    return _spliced(text, splices)


def remove_in_json(text: str, paths: Sequence[KeyPath]) -> str:
    """Remove members and their commas, and keep the comments around them."""
    with_commas, plain_json = _without_extensions(text)
    members_at = cache(lambda start: _members(plain_json, start))
    removed_by_object: dict[int, set[_Member]] = {}
    for keys in paths:
        start = plain_json.index("{")
        for key in keys[:-1]:
            start = members_at(start)[key].value_start
        removed_by_object.setdefault(start, set()).add(members_at(start)[keys[-1]])
    splices = []
    for start, removed in removed_by_object.items():
        for member in removed:
            splices.append(_member_removal(text, member))
            splices += _comma_removal(with_commas, member)
        members = sorted(members_at(start).values())
        kept = [member for member in members if member not in removed]
        has_trailing_comma = bool(_comma_removal(with_commas, members[-1]))
        if kept and not has_trailing_comma:
            splices += _comma_removal(with_commas, kept[-1])
    return _spliced(text, splices)


def _member_removal(text: str, member: _Member) -> _Splice:
    """Return the splice that removes a member. If it has its lines to itself, they are removed whole."""
    line_start = _before_indentation(text, member.key_start)
    rest_of_line = _REST_OF_LINE.match(text, member.end)
    if rest_of_line and text[line_start - 1] == "\n":
        return _Splice(line_start, rest_of_line.end())
    return _Splice(member.key_start, member.end)


def _comma_removal(with_commas: str, member: _Member) -> list[_Splice]:
    """Return the splice that removes the comma after a member, or an empty list if it has none."""
    comma = with_commas.find(",", member.end, _next_token(with_commas, member.end))
    return [] if comma < 0 else [_Splice(comma, comma + 1)]


def _before_indentation(text: str, position: int) -> int:
    while position > 0 and text[position - 1] in " \t":
        position -= 1
    return position


def _without_extensions(text: str) -> tuple[str, str]:
    """Return JSON text without its comments, and also without its trailing commas. Positions are kept."""
    try:
        json.loads(text)  # Claude Code's file can be megabytes of plain JSON, which needs no search.
    except ValueError:
        with_commas = without_comments(text)
        return with_commas, without_trailing_commas(with_commas)
    return text, text


def _members(plain_json: str, object_start: int) -> dict[str, _Member]:
    """Return the members of an object, by key."""
    decode = json.JSONDecoder().raw_decode
    members = {}
    position = _next_token(plain_json, object_start + 1)
    while plain_json[position] != "}":
        key, key_end = decode(plain_json, position)
        start = _next_token(plain_json, key_end)
        _, end = decode(plain_json, start)
        members[key] = _Member(position, start, end)
        position = _next_token(plain_json, end)
    return members


def _next_token(plain_json: str, position: int) -> int:
    separators = _SEPARATORS.match(plain_json, position)
    return separators.end() if separators else position


def _json(value: Any, indentation: str, depth: int) -> str:
    return json.dumps(value, indent=indentation, ensure_ascii=False).replace("\n", "\n" + indentation * depth)


def set_in_yaml(text: str, values: Mapping[KeyPath, Any]) -> str:
    import yaml

    if text and not text.endswith("\n"):
        text += "\n"
    root = _yaml_nodes(text)
    pairs_of = cache(_pairs_by_key)
    splices = []
    for keys, value in values.items():
        key_node, node = None, root
        while keys and isinstance(node, yaml.MappingNode) and keys[0] in pairs_of(node):
            key_node, node = pairs_of(node)[keys[0]][-1]
            keys = keys[1:]
        splices.append(_yaml_splice(text, key_node, node, keys, value))
    return _spliced(text, splices)


def _yaml_splice(text: str, key_node: Any, node: Any, missing_keys: KeyPath, value: Any) -> _Splice:
    """Return the splice that sets a value. `node` is the deepest part of its path that the text has."""
    import yaml

    new = _nested(missing_keys, value)
    block = yaml.dump(new, Dumper=_yaml_dumper(), sort_keys=False, allow_unicode=True, width=10_000)
    flow = json.dumps(new, ensure_ascii=False)
    is_insertion = bool(missing_keys) and isinstance(node, yaml.MappingNode)
    if is_insertion and node.flow_style:
        position = text.index("{", node.start_mark.index) + 1
        separator = ", " if node.value else ""
        return _Splice(position, position, flow[1:-1] + separator)
    if key_node is None:
        return _Splice(len(text), len(text), block)
    if is_insertion:
        position = text.index("\n", key_node.end_mark.index) + 1
        first_key, _ = node.value[0]
        return _Splice(position, position, indent(block, " " * first_key.start_mark.column))
    written = f" {flow}"
    if missing_keys:
        written = "\n" + indent(block, " " * (key_node.start_mark.column + 2)).rstrip()
    return _Splice(key_node.end_mark.index, _end_of(node), f":{written}")


@cache
def _yaml_dumper() -> Any:
    import yaml

    class Dumper(yaml.SafeDumper):
        """This Dumper also quotes text that only YAML 1.2 reads as a number, such as 1e3."""

    Dumper.add_implicit_resolver("!number", re.compile(r"[-+.\d]+[eo.][-+\d]+$", re.I), None)
    return Dumper


def remove_in_yaml(text: str, paths: Sequence[KeyPath]) -> str:
    root = _yaml_nodes(text)
    pairs_of = cache(_pairs_by_key)
    splices = []
    for keys in paths:
        node = root
        for key in keys:
            parent = node
            pairs = pairs_of(parent).get(key, [])
            if len(pairs) != 1:
                raise ValueError(f"{key} is given twice, or comes from a `<<` merge")
            [(key_node, node)] = pairs
        start, end = key_node.start_mark.index, _end_of(node)
        if parent.flow_style:
            comma = _COMMA.match(text, end)
            splices.append(_Splice(start, comma.end() if comma else end))
        else:
            newline = text.find("\n", end)
            line_end = len(text) if newline < 0 else newline + 1
            splices.append(_Splice(_before_indentation(text, start), line_end))
    return _spliced(text, splices)


def _pairs_by_key(mapping: Any) -> dict[str, list[tuple[Any, Any]]]:
    """Return the key and value nodes of a YAML mapping, by key. A key may be given more than once."""
    pairs: dict[str, list[tuple[Any, Any]]] = {}
    for key_node, node in mapping.value:
        if isinstance(key_node.value, str):
            pairs.setdefault(key_node.value, []).append((key_node, node))
    return pairs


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


def set_in_toml(text: str, values: Mapping[KeyPath, Any]) -> str:
    import tomlkit

    document = tomlkit.parse(text)
    tables = _TomlTables(document)
    for keys, value in values.items():
        depth = 0
        while depth < len(keys) - 1 and keys[depth] in tables.at(keys[:depth]):
            depth += 1
        tables.at(keys[:depth])[keys[depth]] = _nested(keys[depth + 1 :], value)
    return tomlkit.dumps(document)


def remove_in_toml(text: str, paths: Sequence[KeyPath]) -> str:
    import tomlkit

    document = tomlkit.parse(text)
    tables = _TomlTables(document)
    table_paths = []
    for keys in paths:
        parent = tables.at(keys[:-1])
        if isinstance(parent[keys[-1]], dict):
            table_paths.append(keys)
        else:
            del parent[keys[-1]]
    text = tomlkit.dumps(document)
    for keys in table_paths:
        text = _without_toml_table(text, keys)
    return text


class _TomlTables:
    """_TomlTables looks each table up once, since tomlkit rebuilds a scattered table at every lookup."""

    def __init__(self, document: Any) -> None:
        self._tables: dict[KeyPath, Any] = {(): document}

    def at(self, keys: KeyPath) -> Any:
        if keys not in self._tables:
            self._tables[keys] = self.at(keys[:-1])[keys[-1]]
        return self._tables[keys]


def _without_toml_table(text: str, keys: KeyPath) -> str:
    import tomlkit

    document = tomlkit.parse(text)
    del _TomlTables(document).at(keys[:-1])[keys[-1]]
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
