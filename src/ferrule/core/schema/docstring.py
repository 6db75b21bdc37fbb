"""A docstring as a tool's description and the notes on its parameters."""

import re

_HEADS = "Args|Arguments|Parameters|Params|Returns|Raises"
_FIELDS = "param|parameter|arg|argument|key|keyword|type|returns?|rtype|raises?"
# The sections that restate the signature. All else is kept, since authors write it for the model.
_REFERENCE = re.compile(
    rf"^(?:{_HEADS}): *(?:\n+[ \t]+.*)+"  # Google
    rf"|^(?:{_HEADS})\n-{{3,}}(?:\n(?!.+\n-{{3,}}$).*)*"  # NumPy
    rf"|^:(?:{_FIELDS})\b[^:\n]*:.*(?:\n[ \t]+.*)*",  # Sphinx
    re.MULTILINE,
)


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if not _REFERENCE.search(text):
        return text, {}
    import docstring_parser

    notes = {
        each.arg_name: " ".join((each.description or "").split())
        for each in docstring_parser.parse(text).params
    }
    return re.sub(r"\n{3,}", "\n\n", _REFERENCE.sub("", text)).strip(), notes
