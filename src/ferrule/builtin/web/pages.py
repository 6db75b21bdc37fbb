"""What was fetched, as something that a model can read."""

import re
from html import unescape

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
from w3lib.encoding import html_to_unicode

from ferrule import Image, ToolError
from ferrule.builtin.web.transfer import Page

_TEXT = re.compile(r"text/.*|.*(json|xml|yaml|toml|javascript)")
_TABLE_TAG = re.compile(r"<(/?)(table|thead|tbody|tfoot|tr|td|th)(?=[\s/>])", re.I)
_SPAN = re.compile(r"""colspan\s*+=[\s"'+0]*+(\d{0,9})(&?)""", re.I)
_TITLE = re.compile(r"<title[^<>]{0,200}>([^<]{1,500})</title", re.I)
MAX_CELLS = 20_000_000
MAX_QUOTE_DEPTH = 128


def readable(page: Page, raw: bool) -> str | Image:
    media_type = page.content_type.partition(";")[0].strip().lower()
    if media_type in Image.COMMON_TYPES:
        return Image(page.data, media_type)
    # Only markup declares its own encoding. In JSON or Markdown, a <meta> tag is just text.
    is_markup = not media_type or media_type.endswith(("html", "xml"))
    text = html_to_unicode(page.content_type + ("" if is_markup else "; charset=utf-8"), page.data)[1]
    if media_type in ("text/html", "application/xhtml+xml") and not raw:
        return _markdown(text, page.url)
    if not _TEXT.fullmatch(media_type) and (media_type == "application/pdf" or re.search("[\0\ufffd]", text)):
        raise ToolError(
            f"{page.status}: {len(page.data):,} bytes of {media_type or 'data'}, which is not text."
        )
    return text


def _markdown(html: str, url: str) -> str:
    options = ConversionOptions(
        base_url=url,
        compact_tables=True,
        extract_metadata=False,
        sup_symbol="^",  # Or 10<sup>6</sup> would be 106.
        sub_symbol="~",
        inline_data_media="alt_text_only",
        # The library's own clean-up drops headers and forms, which hold the whole text of some pages.
        preprocessing=PreprocessingOptions(enabled=False),
        exclude_selectors=["nav"],
        # The time to convert quotes within quotes grows as the cube of their depth.
        max_depth=MAX_QUOTE_DEPTH if html.lower().count("<blockquote") > MAX_QUOTE_DEPTH else None,
    )
    converted = convert(_with_bounded_tables(html), options)
    text, title, note = (converted.content or "").strip(), _title(html), ""
    if converted.warnings:
        note = "[Part of the page could not be converted. Fetch it with raw=true.]"
    elif html.strip() and not text:
        note = "[The page shows no text. It may need JavaScript. To see its HTML, fetch it with raw=true.]"
    heading = "" if title in text else f"# {title}"
    return "\n\n".join(filter(None, [heading, text, note]))


def _title(html: str) -> str:
    found = _TITLE.search(html.partition("<body")[0])
    return " ".join(unescape(found[1]).split()) if found else ""


def _with_bounded_tables(html: str) -> str:
    """Markdown pads each row to the widest. Where that could fill the memory, rows become plain lines."""
    names = [name.lower() for closes, name in _TABLE_TAG.findall(html) if not closes]
    spans = sum(1000 if escape else int(digits or 0) for digits, escape in _SPAN.findall(html))
    if names.count("tr") * (len(names) + spans) <= MAX_CELLS:
        return html

    def plain(tag: re.Match[str]) -> str:
        if tag[2].lower() in ("td", "th"):
            return "<wbr" if tag[1] else " | <wbr"  # An element that shows nothing and needs no end.
        return f"<{tag[1]}p"

    return _TABLE_TAG.sub(plain, html)


def window(text: str, offset: int, limit: int) -> str:
    end = offset + limit
    if offset and offset >= len(text):
        raise ToolError(f"The page has only {len(text):,} characters.")
    if end >= len(text):
        return text[offset:]
    return f"{text[offset:end]}\n\n[{len(text) - end:,} more characters. To go on, use offset={end}.]"
