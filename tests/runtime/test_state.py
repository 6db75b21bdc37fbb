import time

from ferrule.core.marks import Mark
from ferrule.runtime.store.memory import MemoryStore
from ferrule.runtime.store.protocol import DAY

MARKS = (Mark("untrusted", "web", "example.com"), Mark("private", "files"))


async def after_a_restart(conversation, forget=False):
    state = MemoryStore()
    state.keep_marks_across_restarts("server")
    marks = await state.marks(conversation)
    if forget:
        await state.forget(conversation)
    await state.close()
    return marks


async def test_kept_marks_last_while_they_are_in_use_and_until_they_are_forgotten(monkeypatch):
    state, start = MemoryStore(), time.time()
    state.keep_marks_across_restarts("server")
    for conversation in ("busy", "idle", "reset"):
        await state.add_marks(conversation, MARKS)
    assert await after_a_restart("reset", forget=True) == MARKS
    assert await after_a_restart("reset") == ()
    monkeypatch.setattr(time, "time", lambda: start + 20 * DAY)
    await state.marks("busy")
    await state.close()
    monkeypatch.setattr(time, "time", lambda: start + 40 * DAY)
    assert [await after_a_restart(each) for each in ("busy", "idle")] == [MARKS, ()]
