"""What was fetched, as something that a model can read."""

import re

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
from w3lib.encoding import html_to_unicode

from ferrule import Image, ToolError
from ferrule.builtin.web.transfer import Page

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT = re.compile(r"text/.*|.*(json|xml|yaml|toml|javascript)")
# Markdown has no spans, so each is written out as empty cells, and a small page could become a huge one.
_WIDE_SPAN = re.compile(r"""\b(?:col|row)span\s*=\s*["']?[\s+]*0*[1-9]\d{2,}["']?""", re.I)


def readable(page: Page, raw: bool) -> str | Image:
    media_type = page.content_type.partition(";")[0].strip().lower()
    if media_type in _IMAGES:
        return Image(page.data, media_type)
    text = html_to_unicode(page.content_type, page.data)[1]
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
        inline_data_media="alt_text_only",
        hidden_content="reachable",
        # The library's own clean-up drops headers and forms, which hold the whole text of some pages.
        preprocessing=PreprocessingOptions(enabled=False),
        exclude_selectors=["nav"],
    )
    converted = convert(_WIDE_SPAN.sub("", html), options)
    notes = ["[Part of the page could not be converted. Fetch it with raw=true.]"] * bool(converted.warnings)
    return "\n\n".join([(converted.content or "").strip(), *notes]).strip()


def window(text: str, offset: int, limit: int) -> str:
    end = offset + limit
    if offset and offset >= len(text):
        raise ToolError(f"The page has only {len(text):,} characters.")
    if end >= len(text):
        return text[offset:]
    return f"{text[offset:end]}\n\n[{len(text) - end:,} more characters. To go on, use offset={end}.]"
