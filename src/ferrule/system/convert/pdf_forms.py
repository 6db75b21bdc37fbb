"""Put what was entered in a PDF form among the characters of its page. A PDF stores the two apart."""

import math
from typing import Any

from pdfminer.pdftypes import PDFStream, dict_value, list_value, num_value, resolve1
from pdfminer.psparser import PSLiteral
from pdfminer.utils import decode_text
from pdfplumber.page import Page

from ferrule.system.convert.pdf_text import Char

MAX_PARENTS = 32
_HIDDEN = 1 << 1
_PASSWORD = 1 << 13
_PUSH_BUTTON = 1 << 16


def with_fields(page: Page) -> list[Char]:
    """Return the page's characters, with each field as one more, on its line or else at the end."""
    chars = list(page.chars)
    for annotation in map(dict_value, list_value(page.page_obj.annots or [])):
        corners = list(map(num_value, list_value(annotation.get("Rect", []))))
        if len(corners) == 4 and (text := _entry(annotation)):
            _insert(chars, text, _on_page(page, *corners[:2]), _on_page(page, *corners[2:]))
    return chars


def _entry(annotation: dict[str, Any]) -> str:
    """Return the text that stands for a field, or for text typed over the page. Anything else has none."""
    kind = _text(annotation.get("Subtype"))
    if int(num_value(annotation.get("F", 0))) & _HIDDEN or kind not in ("Widget", "FreeText"):
        return ""
    field = parent = annotation
    for _ in range(MAX_PARENTS):  # A field inherits from its parents, which could form a circle.
        parent = dict_value(parent.get("Parent", {}))
        field = parent | field
    if kind == "FreeText":
        typed = _text(field.get("Contents"))
        return f"[{typed}]" if typed else ""
    if int(num_value(field.get("Ff", 0))) & (_PASSWORD | _PUSH_BUTTON):
        return ""
    if _text(field.get("FT")) == "Btn":
        # The buttons of a group share one value, and each has its own state.
        return "☐" if _text(field.get("AS", field.get("V"))) in ("", "Off") else "☒"
    # A choice may be stored as a code, which the field's options pair with the text that is shown.
    options = [list_value(option) for option in list_value(field.get("Opt", []))]
    shown = {_text(option[0]): _text(option[1]) for option in options if len(option) == 2}
    entered = map(_text, list_value(field.get("V")) or [field.get("V")])
    value = ", ".join(shown.get(text, text) for text in entered if text)
    return f"[{_text(field.get('T'))}: {value}]" if value else ""


def _text(value: Any) -> str:
    value = resolve1(value)
    if isinstance(value, PSLiteral):
        value = value.name
    elif isinstance(value, PDFStream):
        value = value.get_data()
    if isinstance(value, bytes):
        value = decode_text(value)
    return " ".join(str(value).split()) if isinstance(value, str | int | float) else ""


def _on_page(page: Page, x: float, y: float) -> tuple[float, float]:
    """Return a point of the file in the coordinates that the page's characters have."""
    left, bottom, right, top = page.page_obj.mediabox
    turned = {90: (y - bottom, right - x), 180: (right - x, top - y), 270: (top - y, x - left)}
    return page.point2coord(turned.get(page.rotation, (x - left, y - bottom)))


def _insert(chars: list[Char], text: str, corner: tuple[float, float], opposite: tuple[float, float]) -> None:
    left, right = sorted([corner[0], opposite[0]])
    top, bottom = sorted([corner[1], opposite[1]])
    x = left + min(right - left, bottom - top) / 2  # The box of a button may take in its label too.
    line = [index for index, char in enumerate(chars) if top < (char["top"] + char["bottom"]) / 2 < bottom]
    position = len(chars)
    if line:
        nearest = min(line, key=lambda index: math.dist((chars[index]["x0"], chars[index]["top"]), (x, top)))
        position = nearest + 1 if chars[nearest]["x0"] < x else nearest
        while 0 < position < len(chars) and _are_one_word(chars[position - 1], chars[position]):
            position += 1
        top, bottom = chars[nearest]["top"], chars[nearest]["bottom"]
    box = {"x0": x, "x1": x, "top": top, "doctop": top, "bottom": bottom, "size": 0, "adv": 0}
    chars.insert(position, box | {"text": text, "upright": True, "matrix": (1, 0, 0, 1, 0, 0)})


def _are_one_word(first: Char, second: Char) -> bool:
    return bool(first["text"].strip() and second["text"].strip() and abs(second["x0"] - first["x1"]) < 1)
