"""This module measures a strict schema against a provider's size limits."""

from collections import Counter

from ferrule.core.data import Json
from ferrule.core.schema.refs import definition_name
from ferrule.providers.schemas import NotStrict

MAX_LEVELS = 10


def measure(schema: Json) -> Counter[str]:
    """Return a schema's counts by limit name. A definition counts at each use. Raises `NotStrict`."""
    known: dict[str, tuple[Counter[str], int]] = {}

    def visit(node: Json, above: int) -> tuple[Counter[str], int]:
        """Return the counts for a node and its contents, and its depth in objects and lists."""
        if name := definition_name(node.get("$ref", "")):
            if name not in known:
                known[name] = Counter(characters=len(name)), 0  # This entry ends a reference cycle.
                known[name] = visit(schema["$defs"][name], above)
            return known[name]
        counts, own = _own_counts(node), int(node.get("type") in ("object", "array"))
        levels = own
        children = [*node.get("properties", {}).values(), *node.get("anyOf", ())]
        for child in [*children, node["items"]] if "items" in node else children:
            if above + levels > MAX_LEVELS:
                break
            more, below = visit(child, above + own)
            counts += more
            levels = max(levels, own + below)
        if above + levels > MAX_LEVELS:
            raise NotStrict(f"it has more than {MAX_LEVELS} levels")
        return counts, levels

    return visit(schema, 0)[0] + Counter(tools=1)


def _own_counts(node: Json) -> Counter[str]:
    properties, values = node.get("properties", {}), node.get("enum", ())
    enum_characters = sum(len(str(each)) for each in values)
    return Counter(
        {
            "properties": len(properties),
            "optional parameters": len(properties) - len(node.get("required", ())),
            "union parameters": int("anyOf" in node or isinstance(node.get("type"), list)),
            "enum values": len(values),
            "characters": enum_characters + sum(map(len, properties)),
            "characters in long enums": enum_characters * (len(values) > 250),
            # OpenAI refuses these characters in the literals of a strict schema.
            "quotes or line breaks in names": sum(
                not {'"', "\n"}.isdisjoint(str(each)) for each in (*properties, *values)
            ),
        }
    )
