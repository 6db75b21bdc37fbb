"""This module reads a tool's description, and those of its parameters, from a docstring."""

import re

_HEADINGS = "Args|Arguments|Parameters|Params|Returns|Raises"
_FIELDS = "param|parameter|arg|argument|key|keyword|type|returns?|rtype|raises?"
# These sections restate the signature. All else is kept, since authors write it for the model.
_SIGNATURE_SECTION = re.compile(
    rf"^(?:{_HEADINGS}): *(?:\n+[ \t]+.*)+"  # Google
    rf"|^(?:{_HEADINGS})\n-{{3,}}(?:\n(?!.+\n-{{3,}}$).*)*"  # NumPy
    rf"|^:(?:{_FIELDS})\b[^:\n]*:.*(?:\n[ \t]+.*)*",  # Sphinx
    re.MULTILINE,
)


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return a docstring without the sections about its signature, and each parameter's description."""
    if not _SIGNATURE_SECTION.search(text):
        return text, {}
    import docstring_parser

    notes = {}
    for parameter in docstring_parser.parse(text).params:
        for name in parameter.arg_name.split(","):  # NumPy's style can describe several at once.
            notes[name.strip()] = " ".join((parameter.description or "").split())
    return re.sub(r"\n{3,}", "\n\n", _SIGNATURE_SECTION.sub("", text)).strip(), notes
