"""Write an equation of Word or PowerPoint on one line, as in x=(-b±√(b^2-4ac))/(2a)."""

from xml.etree.ElementTree import Element

# Each structure's template names its parts, as Office Math Markup does.
_TEMPLATES = {
    "f": "{num}/{den}",
    "sSup": "{e}^{sup}",
    "sSub": "{e}_{sub}",
    "sSubSup": "{e}_{sub}^{sup}",
    "sPre": "_{sub}^{sup} {e}",
    "limLow": "{e}_{lim}",
    "limUpp": "{e}^{lim}",
    "bar": "bar({e})",
}
_SEPARATORS = {"m": "; ", "mr": ", ", "eqArr": "; ", "oMathPara": "; ", "func": " "}
_PARTS = ("e", "num", "den", "sub", "sup", "lim", "deg")


def linear(element: Element) -> str:
    name = _name(element)
    if name == "t":
        return element.text or ""
    if name.endswith("Pr") or name in ("del", "moveFrom"):
        return ""
    children = [(_name(child), linear(child)) for child in element if not _name(child).endswith("Pr")]
    texts = [text for _, text in children]
    parts = dict.fromkeys(_PARTS, "") | {part: _grouped(text) for part, text in children}
    if name == "f" and _setting(element, "type", "bar") == "noBar":
        return " atop ".join(texts)
    if name in _TEMPLATES:
        # The brackets keep a half of x apart from 1/(2x), and x² times 3 apart from x^23.
        text = _TEMPLATES[name].format_map(parts)
        return f"({text})" if name == "f" else f"{text} "
    if name == "rad":
        return f"root({parts['deg']}, {parts['e']})" if parts["deg"] else f"√({dict(children).get('e', '')})"
    if name == "nary":
        limits = [mark + parts[part] for mark, part in (("_", "sub"), ("^", "sup")) if parts[part]]
        return f"{_setting(element, 'chr', '∫')}{''.join(limits)} {parts['e']}"
    if name == "d":
        inner = _setting(element, "sepChr", "|").join(text.strip() for text in texts)
        return _setting(element, "begChr", "(") + inner + _setting(element, "endChr", ")")
    if name == "acc":
        return parts["e"] + _setting(element, "chr", "\N{COMBINING CIRCUMFLEX ACCENT}")
    return _SEPARATORS.get(name, "").join(texts).strip()


def _grouped(text: str) -> str:
    """Put brackets round anything but one symbol or one number."""
    return text if len(text) <= 1 or text.isdecimal() else f"({text})"


def _setting(element: Element, name: str, default: str) -> str:
    setting = element.find(f"{{*}}{_name(element)}Pr/{{*}}{name}")
    return default if setting is None else next(iter(setting.attrib.values()), "")


def _name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]
