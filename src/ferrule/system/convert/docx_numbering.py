"""Work out the numbers of a Word document's lists and headings. The file stores only how to count them."""

import re
from xml.etree.ElementTree import Element

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
MAX_SPELLED_NUMBER = 4000


def attribute(element: Element | None, name: str = "val") -> str:
    """Return an attribute, in whichever version of Word's namespace its element has."""
    if element is None:
        return ""
    return element.get(element.tag.rpartition("}")[0] + "}" + name, "")


class Numbering:
    """A Numbering counts the numbered paragraphs that it is given, in the document's order."""

    def __init__(self, numbering: Element, styles: Element) -> None:
        self.lists = {attribute(entry, "numId"): entry for entry in numbering.iterfind("{*}num")}
        self.definitions = {
            attribute(entry, "abstractNumId"): entry for entry in numbering.iterfind("{*}abstractNum")
        }
        self.styles = {attribute(style, "styleId"): style for style in styles.iterfind("{*}style")}
        self.counts: dict[Element, dict[int, int]] = {}
        """Lists that share a definition continue each other, so each definition has a count by level."""
        self.started: set[tuple[str, int]] = set()

    def next_label(self, paragraph: Element) -> str:
        """Count a paragraph, and return its label, such as 4.2 or (b). A bullet or plain text has none."""
        list_id = self._inherited(paragraph, "numId")
        definition = self._definition(list_id)
        if definition is None or paragraph.find("{*}pPr/{*}rPr/{*}del") is not None:
            return ""
        levels = {_integer(attribute(level, "ilvl")): level for level in definition.iterfind("{*}lvl")}
        restarts = {}
        for override in self.lists[list_id].iterfind("{*}lvlOverride"):
            overridden = _integer(attribute(override, "ilvl"))
            for level in override.iterfind("{*}lvl"):
                levels[overridden] = level
            if start := attribute(override.find("{*}startOverride")):
                restarts[overridden] = _integer(start)
        depth = _integer(self._inherited(paragraph, "ilvl"))
        if depth not in levels:
            return ""
        counts = self.counts.setdefault(definition, {})
        starts = {index: _integer(attribute(level.find("{*}start"))) for index, level in levels.items()}
        starts |= restarts
        is_restart = depth in restarts and (list_id, depth) not in self.started
        self.started.add((list_id, depth))
        counts[depth] = counts[depth] + 1 if depth in counts and not is_restart else starts[depth]
        for index, level in levels.items():
            if index < depth:
                counts.setdefault(index, starts[index])
            elif index > depth and depth < _integer(attribute(level.find("{*}lvlRestart")) or str(index)):
                counts.pop(index, None)
        return _label(levels, counts, depth)

    def _inherited(self, paragraph: Element, name: str) -> str:
        """Return a numbering property of a paragraph, or else of the nearest of its styles that has it."""
        source: Element | None = paragraph
        style_id = attribute(paragraph.find("{*}pPr/{*}pStyle"))
        for _ in range(20):  # Styles could be based on each other in a circle.
            if source is None:
                break
            if value := attribute(source.find(f"{{*}}pPr/{{*}}numPr/{{*}}{name}")):
                return value
            source = self.styles.get(style_id)
            style_id = "" if source is None else attribute(source.find("{*}basedOn"))
        return ""

    def _definition(self, list_id: str, may_be_link: bool = True) -> Element | None:
        if list_id not in self.lists:
            return None
        definition = self.definitions.get(attribute(self.lists[list_id].find("{*}abstractNumId")))
        if definition is not None and may_be_link:
            style = self.styles.get(attribute(definition.find("{*}numStyleLink")))
            if style is not None:
                return self._definition(self._inherited(style, "numId"), may_be_link=False)
        return definition


def _label(levels: dict[int, Element], counts: dict[int, int], depth: int) -> str:
    formats = {index: attribute(level.find("{*}numFmt")) for index, level in levels.items()}
    if formats[depth] == "bullet":
        return ""
    if levels[depth].find("{*}isLgl") is not None:  # Legal numbering writes every level in digits.
        formats = {}

    def number(placeholder: re.Match[str]) -> str:
        index = int(placeholder[1]) - 1
        return _spelled(counts.get(index, 1), formats.get(index, "decimal"))

    return re.sub(r"%(\d)", number, attribute(levels[depth].find("{*}lvlText"))).strip()


def _spelled(number: int, style: str) -> str:
    """Return a number in letters or Roman numerals if its style says so, or else in digits."""
    if style == "none":
        return ""
    if not 0 < number < MAX_SPELLED_NUMBER or not style.endswith(("Letter", "Roman")):
        return f"{number:02}" if style == "decimalZero" else str(number)
    text = ""
    if style.endswith("Letter"):
        rounds, position = divmod(number - 1, 26)
        text = chr(ord("a") + position) * (rounds + 1)
    else:
        for numeral, value in _ROMAN.items():
            count, number = divmod(number, value)
            text += numeral * count
    return text.upper() if style.startswith("upper") else text


def _integer(text: str) -> int:
    return int(text) if text.isdecimal() else 0
