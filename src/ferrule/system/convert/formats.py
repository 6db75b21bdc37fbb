"""Convert a batch of a document's pages, with the reader for its kind. This runs in the worker process."""

import time
from importlib import import_module

from ferrule.system.convert.documents import CHARACTERS_TO_SHOW, PageText
from ferrule.system.convert.pages import Page

MAX_BATCH_CHARACTERS = 5_000_000
MAX_BATCH_SECONDS = 5


def convert_pages(data: bytes, kind: str, first: int) -> tuple[list[PageText], int]:
    """Return the texts of some pages from `first` on, and the number of pages in the document.

    Each conversion opens the whole document again. So after the pages for one call, this converts more until
    it has spent as long on pages as on opening. Reading all pages then takes at most about twice as long as
    converting them at once.
    """
    reader = import_module(f"ferrule.system.convert.{kind}")  # An import must not count as opening.
    started = time.process_time()
    pages: list[Page] = reader.read(data)
    opened = time.process_time()
    if pages and first > len(pages):
        raise ValueError(f"its last page is {len(pages):,}")
    deadline = time.monotonic() + MAX_BATCH_SECONDS
    texts = []
    size = 0
    for page in pages[first - 1 :]:
        body = page.convert().rstrip().lstrip("\n") or "[It has no text. It may be a picture or a scan.]"
        texts.append(PageText(body, page.repeated_header))
        size += texts[-1].size
        was_worth_opening = time.process_time() - opened > opened - started
        if size > CHARACTERS_TO_SHOW and was_worth_opening:
            break
        if size > MAX_BATCH_CHARACTERS or time.monotonic() > deadline:
            break
    return texts, len(pages)
