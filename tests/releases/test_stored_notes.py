"""Notes in an earlier release's format are converted whole, in SQLite and in PostgreSQL."""

import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
from service.postgres import postgres

CALLS = """
import json, sys
import ferrule
web = ferrule.Skill("web")
web.tool(lambda: "a page", name="fetch", read_only=True, untrusted=True)
policy = ferrule.Policy(allow_tainted=["*"])
state, calls = json.loads(sys.argv[1])
with ferrule.Runtime([web, *ferrule.load("memory")], policy=policy, state=state) as runtime:
    session = runtime.session()
    results = [session.call_sync(name, arguments) for name, arguments in calls]
print(json.dumps([result.text if result.is_error else result.value for result in results]))
"""


@pytest.mark.parametrize("database", [nullcontext, postgres], ids=["sqlite", "postgres"])
def test_notes_keep_their_order_scope_and_taint_and_are_found(release, tmp_path, database):
    with database() as server:

        def call(python, *calls):
            words = [python, "-c", CALLS, json.dumps([server and server.url, calls])]
            return json.loads(subprocess.check_output(words, cwd=tmp_path))

        *_, exported = call(
            release.python,
            ("memory_upsert", {"key": "a", "content": "tea for two", "tags": ["né"]}),
            ("memory_upsert", {"key": "b", "content": "tea tea", "scope": "global"}),
            ("fetch", {}),
            ("memory_upsert", {"key": "c", "content": "a much longer note about tea", "category": "drinks"}),
            ("memory_export", {}),
        )
        assert [note["untrusted"] for note in exported["notes"]] == [True, False, False]
        converted, *searches, _, after_forgetting = call(
            sys.executable,
            ("memory_export", {}),
            ("memory_search", {"query": "tea"}),
            ("memory_search", {"query": "tea", "tag": "né"}),
            ("memory_search", {"query": "tea", "category": "drinks"}),
            ("memory_forget", {"key": "a"}),
            ("memory_search", {"query": "tea"}),
        )
        assert converted == exported
        keys = ["".join(note["key"] for note in found["notes"]) for found in [*searches, after_forgetting]]
        assert keys == ["bac", "a", "c", "bc"]
        [refusal] = call(release.python, ("memory_list", {}))
        assert "needs a newer Ferrule" in refusal
