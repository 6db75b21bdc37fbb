"""Name the paths that the HTTP server keeps for itself, and so never gives to a skill's page."""

from ferrule.core.upstream import LOGIN_PATH

WORKER_COUNTS_PATH = "/metrics/worker"
OPERATOR_PATHS = ("/health", "/ready", "/caller", "/metrics", WORKER_COUNTS_PATH)
_RESERVED_PATHS = ("", "/mcp", *OPERATOR_PATHS)
_RESERVED_PREFIXES = ("/console/", LOGIN_PATH, f"/mcp{LOGIN_PATH}")


def is_reserved_path(path: str) -> bool:
    return path.rstrip("/") in _RESERVED_PATHS or f"{path}/".startswith(_RESERVED_PREFIXES)
