"""Convert PDF, Word, Excel and PowerPoint files to pages of Markdown, for the tools that show them."""

from collections.abc import Callable
from typing import NamedTuple

from ferrule.system.cache import SizedCache

EXTRA = "documents"
LIBRARIES = {"pdf": "pdfplumber", "docx": "mammoth", "xlsx": "python_calamine", "pptx": "pptx"}
CHARACTERS_TO_SHOW = 30_000
MAX_CHARACTERS = 50_000_000
CACHE_BYTES = 100_000_000
_MAIN_PARTS = {"docx": b"word/document", "xlsx": b"xl/workbook", "pptx": b"ppt/presentation"}


class PageText(NamedTuple):
    body: str
    repeated_header: str
    """If the page continues a table, this goes before it wherever it is shown on its own."""

    @property
    def size(self) -> int:
        return len(self.body) + len(self.repeated_header)


class Batch(NamedTuple):
    """A Batch holds the consecutive pages that one conversion gave."""

    first: int
    texts: list[PageText]
    page_count: int
    """This is the number of pages in the whole document."""


_latest_batches: SizedCache[Batch] = SizedCache(CACHE_BYTES)
"""The key is a document's content, so a changed document is never shown from here."""


def kind_of(data: bytes) -> str | None:
    """Return the kind of document, judged by its content and not by its name or media type."""
    if data.startswith(b"%PDF-"):
        return "pdf"
    if not data.startswith(b"PK\3\4"):
        return None
    # A zip file ends with the names of its parts, after any document that is embedded in it.
    position, kind = max((data.rfind(name), kind) for kind, name in _MAIN_PARTS.items())
    return kind if position >= 0 else None


def read_pages(data: bytes, kind: str, first: int, is_cancelled: Callable[[], bool]) -> str:
    """Return as many pages from `first` on as fit in one result, with a note on how to go on.

    This blocks, and raises `ConversionError` if the conversion fails.
    """
    batch = _batch_from(data, kind, first, is_cancelled)
    if batch.page_count == 0:
        return "[The document is empty.]"
    texts = _texts_to_show(batch, first)
    shown = [_with_heading(text, number, batch) for number, text in enumerate(texts, first)]
    next_page = first + len(texts)
    if next_page <= batch.page_count:
        shown.append(f"[Go on with page={next_page}.]")
    return "\n\n".join(shown)


def read_to_end(
    data: bytes, kind: str, first: int, is_cancelled: Callable[[], bool], enough_lines: int | None = None
) -> str:
    """Return all pages from `first` on, or only as many as make up `enough_lines` lines.

    This blocks, and raises `ConversionError` if the conversion fails.
    """
    from ferrule.system.convert.process import ConversionError

    pages: list[str] = []
    size = 0
    line_count = 0
    while True:
        next_page = first + len(pages)
        batch = _batch_from(data, kind, next_page, is_cancelled)
        for number, text in enumerate(batch.texts[next_page - batch.first :], next_page):
            if pages and text.repeated_header:  # The table goes on without a break.
                pages.append(f"\n{text.body}")
            else:
                pages.append(f"\n\n{_with_heading(text, number, batch)}")
            size += text.size
            line_count += text.body.count("\n") + 1
        has_enough = enough_lines is not None and line_count >= enough_lines
        if has_enough or first + len(pages) > batch.page_count:
            return "".join(pages).lstrip()
        if size > MAX_CHARACTERS:
            raise ConversionError(f"it has more than {MAX_CHARACTERS:,} characters")


def _with_heading(text: PageText, number: int, batch: Batch) -> str:
    return f"[Page {number} of {batch.page_count}]\n{text.repeated_header}{text.body}"


def _batch_from(data: bytes, kind: str, first: int, is_cancelled: Callable[[], bool]) -> Batch:
    """Return a batch that has the page `first`: the document's latest batch if it will do, or a new one."""
    from ferrule.system.convert.process import convert

    batch = _latest_batches.get(data)
    if batch is None or not _is_enough(batch, first):
        converter = "ferrule.system.convert.formats:convert_pages"
        texts, page_count = convert(converter, data, is_cancelled, kind=kind, first=first)
        batch = Batch(first, [PageText(*text) for text in texts], page_count)
        _latest_batches.put(data, batch, len(data) + sum(text.size for text in batch.texts))
    return batch


def _is_enough(batch: Batch, first: int) -> bool:
    """Return whether a batch has all the pages that a call shows from `first` on."""
    end = batch.first + len(batch.texts)
    if not batch.first <= first < end:
        return False
    return end > batch.page_count or first + len(_texts_to_show(batch, first)) < end


def _texts_to_show(batch: Batch, first: int) -> list[PageText]:
    """Return as many pages from `first` on as fit in one result, and at least one."""
    texts: list[PageText] = []
    size = 0
    for text in batch.texts[first - batch.first :]:
        size += text.size
        if texts and size > CHARACTERS_TO_SHOW:
            break
        texts.append(text)
    return texts
