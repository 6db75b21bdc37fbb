"""Asking an MCP client for something, within the capabilities that it has declared."""

import os
from abc import ABC, abstractmethod
from typing import Any

from ferrule.core.data import Json
from ferrule.core.errors import Unanswered
from ferrule.runtime.callbacks import Answer, Approval, ClientCallbacks


class McpCallbacks(ClientCallbacks, ABC):
    """McpCallbacks lead to an MCP client. An approval reaches it as an elicitation form."""

    reads_resources = True
    missing_capability: str | None = None

    @property
    @abstractmethod
    def capabilities(self) -> Json: ...

    @abstractmethod
    async def send_request(self, method: str, params: Json, key: str | None) -> Json:
        """Send a request to the client, and return its result."""

    def can_ask(self, capability: str) -> bool:
        settings = self.capabilities.get(capability)
        if not isinstance(settings, dict):
            return False
        # A client that lists modes of elicitation has only those.
        return capability != "elicitation" or "form" in settings or not settings

    async def request(self, method: str, params: Json, key: str | None) -> Json:
        capability = method.partition("/")[0]
        if params.get("mode") == "url":
            is_supported = "url" in (self.capabilities.get(capability) or ())
        else:
            is_supported = self.can_ask(capability)
        if not is_supported:
            self.missing_capability = capability
            raise Unanswered(f"This call needs {capability}, which the client does not offer.")
        return await self.send_request(method, params, key)

    async def approve(self, approval: Approval) -> Answer | None:
        if not self.can_ask("elicitation"):
            return None
        # Declining the form is the no.
        choices = {answer: label for answer, label in approval.choices.items() if answer != "no"}
        field = {
            "type": "string",
            "title": "Allow",
            "enum": list(choices),
            "enumNames": list(choices.values()),
            "default": "once",
        }
        schema = {"type": "object", "properties": {"allow": field}}
        # A key that cannot be guessed, so that no answer can be sent ahead of the question.
        key = f"approval-{os.urandom(8).hex()}"
        try:
            response = await self.request(
                "elicitation/create", {"message": approval.text, "requestedSchema": schema}, key
            )
        except Unanswered:
            return None
        if response.get("action") == "cancel":
            return None  # Nobody chose. Headless Codex answers every form so.
        content: Any = response.get("content") or {}
        if response.get("action") != "accept" or not isinstance(content, dict):
            return "no"
        return next((answer for answer in choices if answer == content.get("allow", "once")), "no")
