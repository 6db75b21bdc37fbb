"""What the commands of one conversation share: a temporary folder, a loopback and background jobs."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress

from ferrule import Caller, Context, ToolError
from ferrule.builtin.shell.jobs import Job
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.network import PrivateNetwork
from ferrule.system.sandbox.proxy import Proxy
from ferrule.system.sandbox.table import Host, SandboxError
from ferrule.system.sandbox.view import temporary_folder

MAX_JOBS = 32
MAX_IDLE_CONVERSATIONS = 32


class Conversation:
    def __init__(self) -> None:
        self._folder = temporary_folder()
        self.temporary = os.path.join(self._folder.name, "tmp")
        self.caches = os.path.join(self._folder.name, "caches")
        os.mkdir(self.temporary)
        self.jobs: dict[str, Job] = {}
        """Those in the background, by handle."""
        self.running: set[Job] = set()
        self.calls = 0
        """How many calls of `bash` are under way."""
        self.made: set[str] = set()
        """The protected names in nested projects that its commands have made, and so may change again."""
        self.is_recorded = False
        self.has_ended = False
        self.network: PrivateNetwork | None = None
        self.proxy: Proxy | None = None
        self._source = ""
        self._opening: asyncio.Task[None] | None = None

    async def open_network(self, backend: Backend, hosts: Sequence[Host]) -> None:
        """Make its private network, the first time. Raises `SandboxError`."""
        self._opening = self._opening or asyncio.create_task(self._open_network(backend, hosts))
        await asyncio.shield(self._opening)

    async def _open_network(self, backend: Backend, hosts: Sequence[Host]) -> None:
        try:
            self.network = await asyncio.to_thread(backend.checked_network, hosts)
        except SandboxError:
            if hosts:
                raise
            return  # Each command then has a loopback of its own.
        if self.network and hosts:
            self.proxy = Proxy(hosts)
            await self.proxy.start(self.network.listeners)

    async def start(self, job: Job, timeout: float | None) -> None:
        if self.has_ended:
            raise ToolError("The conversation has ended.")
        await job.start(timeout)
        self.running.add(job)
        job.ended.add_done_callback(lambda _: self._note_end(job))
        if proxy := self.proxy:
            proxy.watch(job.launch.traffic)
            job.ended.add_done_callback(lambda _: proxy.unwatch(job.launch.traffic))

    def _note_end(self, job: Job) -> None:
        self.running.discard(job)
        if job.launch.request.background:
            self._source = self._source or job.launch.source

    async def untrusted_source(self) -> str:
        """Return where a background job got untrusted text, which it can pass on by /tmp or the loopback."""
        for job in list(self.running):
            if job.launch.request.background and not self._source:
                self._source = await asyncio.to_thread(job.launch.untrusted_source)
        return self._source

    async def end(self) -> None:
        self.has_ended = True
        await asyncio.gather(*(job.stop() for job in list(self.running)))
        if self._opening:
            with suppress(SandboxError):
                await self._opening
        if self.proxy:
            self.proxy.close()
        if self.network:
            self.network.close()
        await asyncio.to_thread(self._folder.cleanup)


class Conversations:
    """Conversations gives each caller a share of its own, so that none can use up another's."""

    def __init__(self) -> None:
        self._by_caller: dict[str, dict[str, Conversation]] = {}
        """Each caller's, by id, with the one that was used last at the end."""
        self._endings: set[asyncio.Task[None]] = set()

    def find(self, ctx: Context) -> Conversation | None:
        return self._by_caller.get(ctx.caller.id, {}).get(ctx.conversation)

    async def current(self, ctx: Context) -> Conversation | None:
        """Return the call's conversation, unless a person has since said that a new one has begun."""
        conversation = self.find(ctx)
        if conversation is None or not conversation.is_recorded or await ctx.records("shell").get("open"):
            return self.find(ctx)
        # Its files and its jobs may hold untrusted text, which the new conversation knows nothing of.
        if conversation is self.find(ctx):
            self.end(ctx.caller, ctx.conversation)
        return self.find(ctx)

    async def open(self, ctx: Context) -> Conversation:
        conversation = await self.current(ctx) or Conversation()
        own = self._by_caller.setdefault(ctx.caller.id, {})
        own.pop(ctx.conversation, None)
        idle = [key for key, other in own.items() if not (other.running or other.calls)]
        own[ctx.conversation] = conversation
        for key in idle[:-MAX_IDLE_CONVERSATIONS]:
            self.end(ctx.caller, key)
        if not conversation.is_recorded:
            await ctx.records("shell").put("open", "yes")
            conversation.is_recorded = True
        return conversation

    def make_room_for_job(self, ctx: Context) -> None:
        """Forget a caller's oldest jobs that have ended. Raises `ToolError` if too many are running."""
        own = self._by_caller.get(ctx.caller.id, {}).values()
        jobs = [
            (conversation, handle, job) for conversation in own for handle, job in conversation.jobs.items()
        ]
        ended = [(conversation, handle) for conversation, handle, job in jobs if job.has_ended]
        if len(jobs) - len(ended) >= MAX_JOBS:
            raise ToolError(
                f"You have {MAX_JOBS} jobs running, in all your conversations. End one with job_stop."
            )
        for conversation, handle in ended[:-MAX_JOBS]:
            del conversation.jobs[handle]

    def end(self, caller: Caller, conversation_id: str) -> None:
        own = self._by_caller.get(caller.id, {})
        if conversation := own.pop(conversation_id, None):
            ending = asyncio.create_task(conversation.end())
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)
        if not own:
            self._by_caller.pop(caller.id, None)

    async def end_all(self) -> None:
        for caller_id, own in list(self._by_caller.items()):
            for conversation_id in list(own):
                self.end(Caller(caller_id), conversation_id)
        await asyncio.gather(*self._endings)
