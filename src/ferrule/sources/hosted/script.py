"""This module finds the server in a program, by running the program until it starts to serve."""

import ast
import inspect
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any
from unittest.mock import patch

from ferrule.core.errors import SetupError
from ferrule.sources.hosted import libraries

_RUN_METHODS = (
    *("run", "run_async", "run_stdio_async"),
    *("run_http_async", "run_streamable_http_async", "run_sse_async"),
)
_APP_BUILDERS = ("http_app", "streamable_http_app", "sse_app", "StreamableHTTPSessionManager")
_UVICORN = ("uvicorn", "Server")
_USUAL_NAMES = ("mcp", "server", "app")


class Started(BaseException):
    """Started is raised in a program at the point at which it would begin to serve."""

    def __init__(self, server: Any, options: dict[str, Any]) -> None:
        self.server = server if libraries.is_server(server) else None
        self.has_http_guards = self.server is None or bool(options.get("middleware"))
        """This is true if the program serves an app of its own, or adds HTTP middleware."""

    def has_run_cleanup(self, folder: Path) -> bool:
        """Return whether stopping the program closed something that its server may need."""
        for frame, line in walk_tb(self.__traceback__):
            path = Path(frame.f_code.co_filename)
            if not path.is_relative_to(folder) or frame.f_globals["__name__"].startswith("ferrule."):
                continue
            is_library = "site-packages" in path.relative_to(folder).parts
            if not is_library and _is_in_cleanup_block(path, line):
                return True
        return False


@contextmanager
def stopping_at_start(uses_fastmcp: bool = False) -> Iterator[None]:
    """Make the libraries raise `Started` in place of serving. FastMCP is imported only if it is used."""

    def stop(server: Any, *arguments: Any, **options: Any) -> None:
        raise Started(server, options)

    if uses_fastmcp or "fastmcp" in sys.modules:
        import_module(libraries.FASTMCP[0])
    for module, _ in (libraries.SDK, libraries.OLD_SDK, _UVICORN):
        with suppress(ImportError):
            import_module(module)
    locations = libraries.FASTMCP, libraries.SDK, libraries.OLD_SDK, libraries.LOW_LEVEL, _UVICORN
    with ExitStack() as stack:
        for kind in filter(None, map(libraries.loaded_class, locations)):
            for method in (*_RUN_METHODS, "serve"):
                if hasattr(kind, method):
                    stack.enter_context(patch.object(kind, method, stop))
        # A low-level server opens stdio before it runs, and must not read what is meant for Ferrule.
        stack.enter_context(patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO())))
        stack.enter_context(patch.object(sys, "stdout", open(2, "w", buffering=1, closefd=False)))  # noqa: SIM115
        try:
            yield
        except BaseExceptionGroup as group:
            found: Any = group.subgroup(Started)
            while isinstance(found, BaseExceptionGroup):
                found = found.exceptions[0]
            if found is None:
                raise
            raise found from None


def server_in(module: ModuleType) -> Any:
    """Return a module's server, or None. Of several, the others are taken to be mounted in that one."""
    servers = {name: value for name, value in vars(module).items() if libraries.is_server(value)}
    if len({id(server) for server in servers.values()}) <= 1:
        return next(iter(servers.values()), None)
    for name in _USUAL_NAMES:
        if name in servers:
            return servers[name]
    path = Path(inspect.getfile(module))
    raise SetupError(f"{path} has the servers {', '.join(servers)}. Name one: {path.name}:NAME.")


def main_block(module: ModuleType) -> Callable[[], None] | None:
    """Return what `python server.py` would go on to run, which may add tools, middleware or auth."""
    path = Path(inspect.getfile(module))
    tree = ast.parse(path.read_bytes(), path)
    statements = []
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            statements += node.body
    if not statements or _is_demonstration(tree):
        return None
    code = compile(ast.Module(statements, []), path, "exec")
    return lambda: exec(code, vars(module))


def builds_http_app(path: Path) -> bool:
    calls = _called_names(ast.parse(path.read_bytes(), path))
    return any(name.rpartition(".")[2] in _APP_BUILDERS for name in calls)


def _is_demonstration(tree: ast.Module) -> bool:
    """Return whether a file only calls its own tools and never serves. Loading must not run that."""
    calls = _called_names(tree) - {"asyncio.run", "anyio.run", "subprocess.run"}
    serves = any(name.rpartition(".")[2] in _RUN_METHODS for name in calls)
    return not serves and any(isinstance(node, ast.AsyncFunctionDef) for node in tree.body)


def _called_names(tree: ast.Module) -> set[str]:
    return {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}


def _is_in_cleanup_block(path: Path, line: int) -> bool:
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        cleans_up = isinstance(node, ast.With | ast.AsyncWith) or getattr(node, "finalbody", None)
        if cleans_up and isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or line):
            return True
    return False
