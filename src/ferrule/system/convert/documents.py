"""Convert PDF, Word, Excel and PowerPoint files to pages of Markdown, for the tools that show them."""

from collections.abc import Callable

EXTRA = "documents"
LIBRARIES = {"pdf": "pdfplumber", "docx": "mammoth", "xlsx": "python_calamine", "pptx": "pptx"}
_MAIN_PARTS = {"docx": b"word/document", "xlsx": b"xl/workbook", "pptx": b"ppt/presentation"}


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
    """Return pages from `first` on, with a note on how to continue.

    This blocks, and raises `ConversionError` if the conversion fails.
    """
    from ferrule.system.convert.process import convert

    pages: str = convert("ferrule.system.convert.formats:show", data, is_cancelled, kind=kind, first=first)
    return pages
