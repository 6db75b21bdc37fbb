"""This module keeps what a conversation's commands share: a temporary folder, a loopback and jobs."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress

from ferrule import Caller, Context, ToolError
from ferrule.builtin.shell.jobs import Job
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.network import PrivateNetwork
from ferrule.system.sandbox.proxy import Proxy
from ferrule.system.sandbox.scratch import temporary_folder
from ferrule.system.sandbox.standby import Standby
from ferrule.system.sandbox.table import Host, SandboxError
from ferrule.system.threads import in_thread

MAX_JOBS = 32
MAX_IDLE_CONVERSATIONS = 32


class Conversation:
    """A Conversation holds the shell's state for one conversation."""

    def __init__(self) -> None:
        self._folder = temporary_folder()
        self.temporary = os.path.join(self._folder.name, "tmp")
        self.caches = os.path.join(self._folder.name, "caches")
        os.mkdir(self.temporary)
        self.jobs: dict[str, Job] = {}
        """These are the background jobs, keyed by their handles."""
        self.running: set[Job] = set()
        self.active_calls = 0
        """This counts the calls of `bash` that are in progress."""
        self.own_files: set[str] = set()
        """Its commands created these protected paths in nested projects, so they may change them again."""
        self.is_recorded = False
        """The runtime's store has a record of it, which is deleted if a person starts a new conversation."""
        self.has_ended = False
        self.network: PrivateNetwork | None = None
        self.proxy: Proxy | None = None
        self._standby = Standby()
        self._untrusted_origin = ""
        self._opening: asyncio.Task[None] | None = None

    async def open_network(self, backend: Backend, hosts: Sequence[Host]) -> None:
        """Create the private network unless that has been done. Raises `SandboxError`."""
        if self._opening is None:
            self._opening = asyncio.create_task(self._open_network(backend, hosts))
        await asyncio.shield(self._opening)

    async def _open_network(self, backend: Backend, hosts: Sequence[Host]) -> None:
        try:
            self.network = await in_thread(backend.new_tested_network, hosts)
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
        await job.start(timeout, self._standby)
        self.running.add(job)
        if self.proxy:
            self.proxy.watch(job.launch.traffic)
        job.ended.add_done_callback(lambda _: self._on_job_end(job))
        if self.has_ended:  # It ended while the job was starting.
            await job.stop()

    def _on_job_end(self, job: Job) -> None:
        self.running.discard(job)
        if self.proxy:
            self.proxy.unwatch(job.launch.traffic)
        if job.launch.request.background and not self._untrusted_origin:
            self._untrusted_origin = job.launch.untrusted_origin

    async def untrusted_origin(self) -> str:
        """Return where a background job got untrusted text, which /tmp or the loopback can pass on."""
        for job in list(self.running):
            if job.launch.request.background and not self._untrusted_origin:
                self._untrusted_origin = await in_thread(job.launch.find_untrusted_origin)
        return self._untrusted_origin

    async def end(self) -> None:
        self.has_ended = True
        await asyncio.gather(*(job.stop() for job in list(self.running)))
        await self._standby.close()
        if self._opening:
            with suppress(SandboxError):
                await self._opening
        if self.proxy:
            self.proxy.close()
        if self.network:
            self.network.close()
        await in_thread(self._folder.cleanup)


class Conversations:
    """Conversations keeps all conversations. Its limits are per caller, so none can use up another's."""

    def __init__(self) -> None:
        self._by_caller: dict[str, dict[str, Conversation]] = {}
        """Each caller's conversations are keyed by id, and ordered from least to most recently used."""
        self._endings: set[asyncio.Task[None]] = set()

    def find(self, ctx: Context) -> Conversation | None:
        return self._by_caller.get(ctx.caller.id, {}).get(ctx.conversation)

    async def current(self, ctx: Context) -> Conversation | None:
        """Return the call's conversation, unless a person has since said that a new one has begun."""
        conversation = self.find(ctx)
        if conversation is None or not conversation.is_recorded or await ctx.records("shell").get("open"):
            return self.find(ctx)
        # Its files and jobs may hold untrusted text, and the new conversation is not tainted by that.
        if conversation is self.find(ctx):
            self.end(ctx.caller, ctx.conversation)
        return self.find(ctx)

    async def open(self, ctx: Context) -> Conversation:
        """Return the call's conversation, creating it if necessary, and end the caller's oldest idle ones."""
        conversation = await self.current(ctx) or Conversation()
        own = self._by_caller.setdefault(ctx.caller.id, {})
        own.pop(ctx.conversation, None)
        idle = [key for key, other in own.items() if not (other.running or other.active_calls)]
        own[ctx.conversation] = conversation
        for key in idle[:-MAX_IDLE_CONVERSATIONS]:
            self.end(ctx.caller, key)
        if not conversation.is_recorded:
            await ctx.records("shell").put("open", "yes")
            conversation.is_recorded = True
        return conversation

    def make_room_for_job(self, ctx: Context) -> None:
        """Forget a caller's oldest jobs that have ended. Raises `ToolError` if too many are running."""
        running = 0
        ended = []
        for conversation in self._by_caller.get(ctx.caller.id, {}).values():
            for handle, job in conversation.jobs.items():
                if job.has_ended:
                    ended.append((conversation, handle))
                else:
                    running += 1
        if running >= MAX_JOBS:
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
