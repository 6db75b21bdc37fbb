"""How a response ended decides whether its calls run."""

import pytest
from providers.vendors import ANTHROPIC, CHAT, GEMINI, RESPONSES

from ferrule import Runtime, Skill, Tool

ENDINGS = [
    (ANTHROPIC, {"stop_reason": "schema_enforcement_failed"}),
    (ANTHROPIC, {"stop_reason": "refusal"}),
    (ANTHROPIC, {"stop_reason": "something_new"}),
    (CHAT, {"finish_reason": "content_filter"}),
    (RESPONSES, {"status": "failed"}),
    (RESPONSES, {"status": "cancelled"}),
    (RESPONSES, {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}),
    (GEMINI, {"finishReason": "MALFORMED_FUNCTION_CALL"}),
    (GEMINI, {"finishReason": "UNEXPECTED_TOOL_CALL"}),
    (GEMINI, {"finishReason": "SAFETY"}),
]


@pytest.mark.parametrize(("vendor", "ending"), ENDINGS, ids=repr)
async def test_a_response_that_was_not_completed_runs_nothing(vendor, ending):
    ran = []
    skill = Skill("post", items=[Tool("send", "Send.", lambda arguments, ctx: ran.append(arguments))])
    reply = vendor.reply([("a", "send", {}), ("b", "send", {})])
    (reply.get("choices") or reply.get("candidates") or [reply])[0].update(ending)
    async with Runtime(skill) as runtime:
        answer = await vendor.module.respond(runtime.session(), reply)
    seen = vendor.seen(answer if isinstance(answer, list) else [answer])
    assert not ran
    assert [result.id for result in seen] == ["a", "b"]
    assert all(result.is_error and "did not run" in result.text for result in seen)
