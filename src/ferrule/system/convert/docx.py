"""Read a Word document as pages. This runs in the worker process."""

import re
from functools import partial
from io import BytesIO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement
from zipfile import ZipFile

import mammoth

from ferrule.system.convert import equations
from ferrule.system.convert.docx_numbering import Numbering, attribute
from ferrule.system.convert.html import to_markdown
from ferrule.system.convert.pages import Page

CHARACTERS_PER_PAGE = 10_000
_TEXT_PART = re.compile(r"word/(document|footnotes|endnotes)\d*\.xml")
# Mammoth drops these elements with all their text, so each takes the name of one that it reads.
_RENAMED = dict.fromkeys(["fldSimple", "dir", "bdo", "ruby", "rubyBase"], "smartTag")
_RENAMED |= {"cr": "br", "ptab": "tab"}
_CHECKBOXES = {'<input checked="checked" type="checkbox" />': "☒", '<input type="checkbox" />': "☐"}
_LABEL_MARK = "\U0010fffd"
"""This character of private use precedes a paragraph's own label, which replaces Markdown's count."""
_MARKDOWN_COUNT = re.compile(rf"^( *)(?:\d+\. |[-*+] )*{_LABEL_MARK}", re.MULTILINE)


def read(data: bytes) -> list[Page]:
    """Split a Word document into parts of about equal length, since the file has no fixed pages."""
    file = _simplified(data)
    html = mammoth.convert_to_html(
        file, convert_image=lambda image: [], include_embedded_style_map=False
    ).value
    for tag, symbol in _CHECKBOXES.items():
        html = html.replace(tag, symbol)
    text = _MARKDOWN_COUNT.sub(r"\1", to_markdown(html, None)[0]).replace(_LABEL_MARK, "")
    parts = [""]
    for line in text.splitlines(keepends=True):
        if len(parts[-1]) >= CHARACTERS_PER_PAGE:
            parts.append("")
        parts[-1] += line
    return [Page(partial(str, part)) for part in parts if part]


def _simplified(data: bytes) -> BytesIO:
    """Return the document without its pictures, and with plain text in place of what mammoth would drop."""
    file = BytesIO()
    with ZipFile(BytesIO(data)) as source, ZipFile(file, "w") as target:
        numbering = Numbering(_part(source, "numbering"), _part(source, "styles"))
        for name in dict.fromkeys(source.namelist()):
            if _TEXT_PART.fullmatch(name):
                root = ElementTree.fromstring(source.read(name))
                _simplify(root, root.tag.rpartition("}")[0] + "}", numbering)
                target.writestr(name, ElementTree.tostring(root, "utf-8"))
            elif name.endswith((".xml", ".rels")):
                target.writestr(name, source.read(name))
    return file


def _part(archive: ZipFile, kind: str) -> Element:
    for name in archive.namelist():
        if re.fullmatch(rf"word/{kind}\d*\.xml", name):
            return ElementTree.fromstring(archive.read(name))
    return Element(kind)


def _simplify(parent: Element, namespace: str, numbering: Numbering) -> None:
    for index, element in enumerate(parent):
        name = element.tag.rpartition("}")[2]
        # Mammoth shows none of these, so their paragraphs must not be counted.
        if name in ("del", "moveFrom", "Choice", "pPr", "rPr") or _is_deleted(element, name):
            continue
        if name in ("oMath", "oMathPara"):
            parent[index] = _run(equations.linear(element), namespace)
            continue
        if name == "altChunk":
            parent[index] = Element(namespace + "p")
            parent[index].append(_run("[An embedded document is not shown.]", namespace))
        elif name == "fldChar" and (choice := _chosen_entry(element)):
            parent.append(_run(choice, namespace))
        elif name in _RENAMED:
            element.tag = namespace + _RENAMED[name]
        elif name == "tr" and (skipped := attribute(element.find("{*}trPr/{*}gridBefore"))) not in ("", "0"):
            element.insert(0, _empty_cell(skipped, namespace))
        elif name == "p" and (label := numbering.next_label(element)):
            element.insert(1, _run(f"{_LABEL_MARK}{label} ", namespace))
        _simplify(element, namespace, numbering)


def _is_deleted(element: Element, name: str) -> bool:
    return name == "tr" and element.find("{*}trPr/{*}del") is not None


def _empty_cell(columns: str, namespace: str) -> Element:
    """Return a cell for the columns that a row skips, so that its other cells stay in their own."""
    cell = Element(namespace + "tc")
    SubElement(SubElement(cell, namespace + "tcPr"), namespace + "gridSpan", {namespace + "val": columns})
    return cell


def _chosen_entry(field: Element) -> str:
    """Return what is chosen in a drop-down form field, which stores only the position of the choice."""
    entries = field.findall("{*}ffData/{*}ddList/{*}listEntry")
    by_position = {str(position): attribute(entry) for position, entry in enumerate(entries)}
    return by_position.get(attribute(field.find("{*}ffData/{*}ddList/{*}result")) or "0", "")


def _run(text: str, namespace: str) -> Element:
    run = Element(namespace + "r")
    SubElement(run, namespace + "t").text = text
    return run
