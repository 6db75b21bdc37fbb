"""Read a Word document as pages. This runs in the worker process."""

from functools import partial
from io import BytesIO

import mammoth

from ferrule.system.convert.html import to_markdown
from ferrule.system.convert.pages import Page

CHARACTERS_PER_PAGE = 10_000


def read(data: bytes) -> list[Page]:
    """Split a Word document into parts of about equal length, since the file has no fixed pages."""
    file = BytesIO(data)
    html = mammoth.convert_to_html(file, convert_image=lambda image: [], include_embedded_style_map=False)
    parts = [""]
    for line in to_markdown(html.value, None)[0].splitlines(keepends=True):
        if len(parts[-1]) >= CHARACTERS_PER_PAGE:
            parts.append("")
        parts[-1] += line
    return [Page(partial(str, part)) for part in parts if part]
