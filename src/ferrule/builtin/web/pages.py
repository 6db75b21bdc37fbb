"""Convert a fetched response into text or an image that a model can read."""

import re

from w3lib.encoding import html_body_declared_encoding, http_content_type_encoding, read_bom

from ferrule import Context, Image, SetupError, ToolError, require_extra
from ferrule.builtin.web.transfer import Page
from ferrule.system.convert import documents
from ferrule.system.convert.process import ConversionError, convert
from ferrule.system.decoding import DecodingError, decode

_TEXT = re.compile(r"text/.*|.*(json|xml|yaml|toml|javascript)")
_NEXT_PAGE = re.compile(r"\[Go on with page=\d+\.]")


def readable(page: Page, raw: bool, first_page: int, encoding: str | None, ctx: Context) -> str | Image:
    """Return the body as text or as an image. This blocks, and raises `ToolError`."""
    media_type = page.content_type.partition(";")[0].strip().lower()
    if media_type in Image.COMMON_TYPES:
        return Image(page.data, media_type)
    if kind := documents.kind_of(page.data):
        return _document(page, kind, first_page, ctx)
    text, note = _text(page, media_type, encoding)
    if media_type in ("text/html", "application/xhtml+xml") and not raw:
        text = _markdown(text, page.url, ctx)
    if note and not ctx.in_script:  # A script would take the note for the first line of the data.
        return f"[{note}]\n{text}"
    return text


def has_more_pages(page: Page, content: str | Image) -> bool:
    """Return whether a response is a document that goes on after the content that `readable` gave."""
    if page.failed or not isinstance(content, str) or not documents.kind_of(page.data):
        return False
    return _NEXT_PAGE.fullmatch(content.rpartition("\n")[2]) is not None


def _text(page: Page, media_type: str, encoding: str | None) -> tuple[str, str]:
    """Return the text, and a note if its encoding is a guess."""
    encoding = encoding or _declared_encoding(page, media_type)
    not_text = ToolError(
        f"{page.status}: {len(page.data):,} bytes of {media_type or 'data'}, which is not text."
    )
    try:
        decoded = decode(page.data, encoding)
    except DecodingError as error:
        if encoding:
            raise ToolError(f"The page {error}.") from None
        raise not_text from None
    is_binary = media_type == "application/pdf" or re.search("[\0\ufffd]", decoded.text)
    if is_binary and not _TEXT.fullmatch(media_type):
        raise not_text
    return decoded.text, "" if encoding else decoded.note


def _declared_encoding(page: Page, media_type: str) -> str | None:
    declared = read_bom(page.data)[0] or http_content_type_encoding(page.content_type)
    # Only markup declares its own encoding. In JSON or Markdown, a <meta> tag is just text.
    if not declared and (not media_type or media_type.endswith(("html", "xml"))):
        return html_body_declared_encoding(page.data)
    return declared


def _markdown(html: str, url: str, ctx: Context) -> str:
    data = html.encode(errors="replace")
    try:
        return str(convert("ferrule.system.convert.html:web_page", data, lambda: ctx.cancelled, url=url))
    except ConversionError as error:
        raise ToolError(f"Cannot convert the page: {error}. Fetch it with raw=true.") from None


def _document(page: Page, kind: str, first_page: int, ctx: Context) -> str:
    try:
        require_extra(documents.EXTRA, documents.LIBRARIES[kind])
        read = documents.read_to_end if ctx.in_script else documents.read_pages
        return read(page.data, kind, first_page, lambda: ctx.cancelled)
    except (ConversionError, SetupError) as error:
        raise ToolError(f"Cannot read the {kind.upper()} file: {error}") from None


def window(text: str, offset: int, end: int) -> str:
    """Return a part of a text, with a note on how to go on if more follows."""
    if offset and offset >= len(text):
        raise ToolError(f"The page has only {len(text):,} characters.")
    if end >= len(text):
        return text[offset:]
    return f"{text[offset:end]}\n\n[{len(text) - end:,} more characters. To go on, use offset={end}.]"
