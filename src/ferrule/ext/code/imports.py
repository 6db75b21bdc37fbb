"""Give a script that substitutes text the module in script_re.py, in place of the interpreter's own `re`."""

import ast
from functools import cache
from importlib.resources import files
from itertools import accumulate

import pydantic_monty as monty

_MODULE = "script_re"


def with_script_re(code: str, nodes: list[ast.AST]) -> str:
    """Return a script's code with its imports of `re` changed, if it names `sub` or `subn`. No line moves."""
    if not any(map(_names_sub, nodes)):
        return code
    data = code.encode()
    line_starts = [0, *accumulate(map(len, data.splitlines(keepends=True)))]
    edits = []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "re":
            start = line_starts[node.lineno - 1] + node.col_offset
            edits.append((data.index(b"re", start + len("from")), _MODULE))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name == "re":
                    start = line_starts[alias.lineno - 1] + alias.col_offset
                    edits.append((start, _MODULE if alias.asname else f"{_MODULE} as re"))
    edited = bytearray(data)
    for start, text in sorted(edits, reverse=True):
        edited[start : start + len("re")] = text.encode()
    return edited.decode()


def importable_files() -> monty.OSAccess:
    """Return the only file that an import can find."""
    return monty.OSAccess([monty.MemoryFile(f"/{_MODULE}.py", _module_text())])


@cache
def _module_text() -> str:
    return files(__package__).joinpath(f"{_MODULE}.py").read_text()


def _names_sub(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr=name) | ast.Name(id=name) | ast.alias(name=name):
            return name in ("sub", "subn")
    return False
