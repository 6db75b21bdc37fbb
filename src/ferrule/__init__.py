"""Define an agent tool once, run it anywhere, safely and fast."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_NAMES = {
    "core.content": "Audio Document Image Link Message Text",
    "core.context": "Context",
    "core.errors": "DefinitionError NotFound Refused SetupError ToolError Unanswered require_extra",
    "core.schema.parameter": "Parameter",
    "core.result": "Result",
    "policy.rules": "Rule",
    "core.skill": "Skill",
    "core.subject": "Subject",
    "core.tool": "Tool",
    "core.verdict": "Caller Verdict allow ask deny",
    "core.words": "search_terms",
    "mcp.server.http.auth": "OAuth Tokens",
    "serving": "asgi serve serve_async",
    "core.approval": "Approval",
    "core.masking": "secret",
    "policy.policy": "Policy",
    "system.process": "Child Output run_command",
    "system.sandbox.table": "Sandbox",
    "assembly": "Runtime",
    "runtime.call": "Call",
    "core.transform": "Transform",
    "runtime.session": "Session",
    "ext.code.limits": "ScriptLimits",
    "ext.terminal": "approve_in_terminal",
    "sources.command.definitions": "command_tool",
    "sources.load": "load load_all",
    "sources.servers.server": "mcp_server",
    "sources.openapi": "openapi",
    "sources.skills.library": "skill_folders",
}
_MODULES = {"testing": "testing"} | {name: f"providers.{name}" for name in ("openai", "anthropic", "gemini")}
_MODULES |= {name: f"adapters.{name}" for name in ("pydantic_ai", "langchain", "openai_agents")}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    """Import a public name at its first use, so that a program pays only for what it uses."""
    if name in _MODULES:
        value = import_module(f"ferrule.{_MODULES[name]}")
    elif name in _HOMES:
        value = getattr(import_module(f"ferrule.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES, "__version__"])
