"""Convert HTML to Markdown. This runs in the worker process."""

import re
from html import unescape

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

_TABLE_TAG = re.compile(r"<(/?)(table|thead|tbody|tfoot|tr|td|th)(?=[\s/>])", re.I)
_SPAN = re.compile(r"""colspan\s*+=[\s"'+0]*+(\d{0,9})(&?)""", re.I)
_TITLE = re.compile(r"<title[^<>]{0,200}>([^<]{1,500})</title", re.I)
MAX_CELLS = 20_000_000
MAX_QUOTE_DEPTH = 128
MAX_GROWTH = 10
SMALL_CHARACTERS = 100_000
"""Markdown up to this length is kept, however short its HTML is."""


def to_markdown(html: str, url: str | None) -> tuple[str, bool]:
    """Return the Markdown, and whether it is complete.

    Markdown repeats the markers of all enclosing quotes and lists on each line, so deep nesting makes it
    swell. Such a page is given as plain text.
    """
    text, is_complete = _convert(html, url, "markdown")
    if len(text) <= max(MAX_GROWTH * len(html), SMALL_CHARACTERS):
        return text, is_complete
    text, _ = _convert(html, url, "plain")
    return text, False


def _convert(html: str, url: str | None, output_format: str) -> tuple[str, bool]:
    options = ConversionOptions(
        output_format=output_format,
        base_url=url,
        compact_tables=True,
        extract_metadata=False,
        sup_symbol="^",  # Otherwise 10<sup>6</sup> would become 106.
        sub_symbol="~",
        inline_data_media="alt_text_only",
        # The library's own clean-up drops headers and forms, which hold the whole text of some pages.
        preprocessing=PreprocessingOptions(enabled=False),
        exclude_selectors=["nav"],
        # In version 3 of the library, the time for quotes within quotes grows as the cube of their depth.
        max_depth=MAX_QUOTE_DEPTH if html.lower().count("<blockquote") > MAX_QUOTE_DEPTH else None,
    )
    converted = convert(_with_bounded_tables(html), options)
    return (converted.content or "").strip(), not converted.warnings


def web_page(data: bytes, url: str) -> str:
    """Return a page in UTF-8 as Markdown, with its title and with a note if something is missing."""
    html = data.decode()
    text, is_complete = to_markdown(html, url)
    title = _title(html)
    note = ""
    if not is_complete:
        note = "[Part of the page could not be converted. Fetch it with raw=true.]"
    elif html.strip() and not text:
        note = "[The page shows no text. It may need JavaScript. To see its HTML, fetch it with raw=true.]"
    heading = "" if title in text else f"# {title}"
    return "\n\n".join(filter(None, [heading, text, note]))


def _title(html: str) -> str:
    found = _TITLE.search(html.partition("<body")[0])
    return " ".join(unescape(found[1]).split()) if found else ""


def _with_bounded_tables(html: str) -> str:
    """Return the HTML, with its table rows turned into plain lines if they could exhaust memory.

    The risk arises because Markdown pads every row to the width of the widest.
    """
    names = [name.lower() for closes, name in _TABLE_TAG.findall(html) if not closes]
    # A span that is written with a character reference counts as the widest that HTML allows.
    spans = sum(1000 if ampersand else int(digits or 0) for digits, ampersand in _SPAN.findall(html))
    if names.count("tr") * (len(names) + spans) <= MAX_CELLS:
        return html

    def plain(tag: re.Match[str]) -> str:
        slash, name = tag.groups()
        if name.lower() in ("td", "th"):
            return "<wbr" if slash else " | <wbr"  # <wbr> shows nothing and needs no end tag.
        return f"<{slash}p"

    return _TABLE_TAG.sub(plain, html)
