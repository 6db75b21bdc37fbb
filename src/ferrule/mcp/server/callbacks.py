"""Send an MCP client the questions of a tool or of the policy, if its capabilities allow that."""

import os
from abc import ABC, abstractmethod
from typing import Any

from ferrule.core.data import Json
from ferrule.core.errors import Unanswered
from ferrule.runtime.callbacks import Answer, Approval, ClientCallbacks


class McpCallbacks(ClientCallbacks, ABC):
    """McpCallbacks are the callbacks to an MCP client. They ask for approvals with an elicitation form."""

    reads_resources = True
    missing_capability: str | None = None
    """This is the capability that a question needed and the client lacked, if there was one."""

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
        if capability == "elicitation" and settings:
            return "form" in settings  # A client that lists modes of elicitation has only those.
        return True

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
        # The person says "no" by declining the form.
        choices = {answer: label for answer, label in approval.choices.items() if answer != "no"}
        field = {
            "type": "string",
            "title": "Allow",
            "enum": list(choices),
            "enumNames": list(choices.values()),
            "default": "once",
        }
        schema = {"type": "object", "properties": {"allow": field}}
        # The key cannot be guessed, so no answer can be sent ahead of the question.
        key = f"approval-{os.urandom(8).hex()}"
        try:
            response = await self.request(
                "elicitation/create", {"message": approval.text, "requestedSchema": schema}, key
            )
        except Unanswered:
            return None
        if response.get("action") == "cancel":
            return None  # Nobody made a choice. Headless Codex cancels every form.
        content: Any = response.get("content") or {}
        if response.get("action") != "accept" or not isinstance(content, dict):
            return "no"
        for answer in choices:
            if answer == content.get("allow", "once"):
                return answer
        return "no"
