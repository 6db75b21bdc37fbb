"""Find the cells that a workbook shows as percentages. Calamine gives their values, but no formats."""

import re
from collections.abc import Callable
from functools import cache
from io import BytesIO
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

_BUILT_IN_FORMATS = {"9": "0%", "10": "0.00%"}
# A percent sign that is quoted, escaped or used as padding does not scale the number.
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')


class Percentages:
    """Percentages knows which of a workbook's cell styles show a number as a percentage."""

    def __init__(self, data: bytes) -> None:
        self.archive = ZipFile(BytesIO(data))
        # Calamine also finds a part whatever the case of its name.
        self.parts = {part.filename.lower().replace("\\", "/"): part for part in self.archive.infolist()}
        styles = self._parse("xl/styles.xml")
        formats = dict(_BUILT_IN_FORMATS)
        for custom in styles.iterfind("{*}numFmts/{*}numFmt"):
            formats[custom.get("numFmtId", "")] = _LITERAL.sub("", custom.get("formatCode", ""))
        self.styles = {
            str(index)
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
            if "%" in formats.get(style.get("numFmtId", ""), "")
        }

    def apply(
        self, sheet: str, rows: list[list[Any]], start: tuple[int, int], adjust: Callable[[str], str] = str
    ) -> None:
        """Replace each percentage in a sheet's rows with text such as 25%. `start` locates the first cell."""
        part = self.parts.get(self._path_of(sheet)) if self.styles else None
        if part is None:
            return
        row = column = -1

        def visit(tag: str, attributes: dict[str, str]) -> None:
            nonlocal row, column
            # A row or cell that does not state its position follows the one before it.
            if tag == "c" or tag.endswith(":c"):
                column = _column(attributes["r"].rstrip("0123456789")) if "r" in attributes else column + 1
                if attributes.get("s", "0") in self.styles:
                    _replace(rows, row - start[0], column - start[1], adjust)
            elif tag == "row" or tag.endswith(":row"):
                row = int(attributes["r"]) - 1 if "r" in attributes else row + 1
                column = -1

        parser = expat.ParserCreate()  # This builds no tree, so a large sheet needs no more memory.
        parser.StartElementHandler = visit
        with self.archive.open(part) as file:
            parser.ParseFile(file)

    def _path_of(self, sheet: str) -> str:
        links = self._parse("xl/_rels/workbook.xml.rels")
        targets = {link.get("Id"): link.get("Target", "").lower() for link in links}
        for entry in self._parse("xl/workbook.xml").iterfind("{*}sheets/{*}sheet"):
            for key, value in entry.items():
                if entry.get("name") == sheet and key.endswith("}id"):
                    return "xl/" + targets[value].removeprefix("/").removeprefix("xl/")
        return ""

    def _parse(self, path: str) -> ElementTree.Element:
        if path not in self.parts:
            return ElementTree.Element("absent")
        return ElementTree.fromstring(self.archive.read(self.parts[path]))


def _replace(rows: list[list[Any]], row: int, column: int, adjust: Callable[[str], str]) -> None:
    # An empty cell may have a style, and lie outside the rows.
    if 0 <= row < len(rows) and 0 <= column < len(rows[row]) and isinstance(rows[row][column], float):
        rows[row][column] = adjust(f"{rows[row][column] * 100:.15g}%")


@cache
def _column(letters: str) -> int:
    """Return the position of a column such as AB, counting from 0."""
    number = 0
    for letter in letters.upper():
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1
