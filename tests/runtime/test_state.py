import random
import time

import pytest

from ferrule.core.errors import ToolError
from ferrule.core.taint import TaintLabel
from ferrule.runtime.store import memory
from ferrule.runtime.store.memory import MemoryStore
from ferrule.runtime.store.protocol import DAY
from ferrule.system.disk import user_folder

TAINTS = (TaintLabel("untrusted", "web", "example.com"), TaintLabel("private", "files"))


async def after_a_restart(conversation, forget=False):
    state = MemoryStore()
    state.keep_taint_across_restarts("server")
    taint = await state.taint(conversation)
    if forget:
        await state.forget(conversation)
    await state.close()
    return taint


async def test_kept_taint_lasts_while_it_is_in_use_and_until_it_is_forgotten(monkeypatch):
    state, start = MemoryStore(), time.time()
    state.keep_taint_across_restarts("server")
    for conversation in ("busy", "idle", "reset"):
        await state.add_taint(conversation, TAINTS)
    assert await after_a_restart("reset", forget=True) == TAINTS
    assert await after_a_restart("reset") == ()
    monkeypatch.setattr(time, "time", lambda: start + 20 * DAY)
    await state.taint("busy")
    await state.close()
    monkeypatch.setattr(time, "time", lambda: start + 40 * DAY)
    assert [await after_a_restart(name) for name in ("busy", "idle")] == [TAINTS, ()]


async def test_taint_is_read_from_a_folder_that_cannot_be_written_and_new_taint_is_refused():
    state = MemoryStore()
    state.keep_taint_across_restarts("server")
    await state.add_taint("old", TAINTS)
    await state.close()
    lock = user_folder("state") / "marks-1.sqlite.lock"
    lock.unlink(missing_ok=True)
    lock.mkdir()  # Permissions would not stop root.
    assert [await after_a_restart(name) for name in ("old", "new")] == [TAINTS, ()]
    state.keep_taint_across_restarts("server")
    await state.add_taint("old", TAINTS)
    for _ in range(2):
        with pytest.raises(ToolError, match="cannot write"):
            await state.add_taint("new", TAINTS)


async def test_taint_that_cannot_be_read_taints_every_conversation_until_it_starts_anew():
    user_folder("state").mkdir(parents=True, exist_ok=True)
    (user_folder("state") / "marks-1.sqlite").write_bytes(b"not a database" * 100)
    state = MemoryStore()
    state.keep_taint_across_restarts("server")
    await state.forget("reset")
    assert {label.kind for label in await state.taint("any")} == {"untrusted", "private"}
    assert [await state.taint("reset"), await state.taint("reset")] == [(), ()]


async def test_conversations_beyond_the_limit_leave_memory_and_keep_their_taint(monkeypatch):
    monkeypatch.setattr(memory, "MAX_CONVERSATIONS", 3)
    choices, state, reference = random.Random(1), MemoryStore(), MemoryStore()
    state.keep_taint_across_restarts("server")
    for _ in range(400):
        conversation, label = f"chat-{choices.randrange(12)}", choices.choice(TAINTS)
        action = choices.choices(["add", "read", "forget", "restart"], [8, 8, 2, 1])[0]
        for store in (state, reference):
            if action == "add":
                await store.add_taint(conversation, (label,))
            elif action == "forget":
                await store.forget(conversation)
        if action == "restart":
            await state.close()
            state = MemoryStore()
            state.keep_taint_across_restarts("server")
        assert set(await state.taint(conversation)) == set(await reference.taint(conversation))
        assert len(state._taint) <= 3
    await state.close()


async def test_a_caller_who_fills_the_store_loses_only_their_own_records(monkeypatch):
    monkeypatch.setattr(memory, "MAX_RECORD_CHARACTERS", 100_000)
    state = MemoryStore()
    await state.put("2:bo:chat", "grant:send", "yes")
    for number in range(300):
        await state.put(f"3:ann:{number}", "result:1", "x" * 1000 * (number % 7))
    await state.put("2:cy:chat", "result:1", "x" * 200_000)
    assert await state.get("2:bo:chat", "grant:send") == "yes"
    assert await state.get("3:ann:299", "result:1")
    assert await state.get("3:ann:1", "result:1") is None
