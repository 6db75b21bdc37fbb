"""This module defines the shell's tools: `bash`, `job_output` and `job_stop`."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from typing import Annotated

from msgspec import Meta

from ferrule import Context, Result, ToolError, Verdict, ask, deny
from ferrule.builtin.shell import permission
from ferrule.builtin.shell.conversations import Conversation, Conversations
from ferrule.builtin.shell.jobs import Job
from ferrule.builtin.shell.launch import Launch, Request
from ferrule.builtin.shell.launcher import Launcher
from ferrule.builtin.shell.plan import Plan
from ferrule.system.sandbox.table import Sandbox, SandboxError
from ferrule.system.threads import in_thread
from ferrule.workspace import paths
from ferrule.workspace.access import Access, on_every_path
from ferrule.workspace.paths import Arguments

TIMEOUT = 120
MAX_COMMAND_BYTES = 100_000  # Linux accepts 128 KiB in one argument.


class Shell:
    """A Shell holds the tools' state. Its methods are the tools, and the functions that judge their calls."""

    def __init__(self, sandbox: Sandbox | None, env: Mapping[str, str]) -> None:
        self.conversations = Conversations()
        self._launcher = Launcher(sandbox or Sandbox(), env)
        self._must_confine = sandbox is not None
        self.confinement = ""
        if self._launcher.backend.is_installed:
            self.confinement = f"the workspace; {sandbox.describe()}" if sandbox else "the workspace"

    async def lifespan(self) -> AsyncIterator[None]:
        yield
        await self.conversations.end_all()

    def is_open_world(self, arguments: Arguments) -> bool:
        request = Request(**arguments)
        return request.network or not self._is_confined(request) or self._launcher.sandbox.is_open_world

    def is_read_only(self, arguments: Arguments) -> bool:
        request = Request(**arguments)
        return self._is_confined(request) and not (request.write or request.network)

    def _is_confined(self, request: Request) -> bool:
        return not (request.unconfined or self._why_not_confinable(request))

    def _why_not_confinable(self, request: Request) -> str:
        """Return why a command cannot be confined, or an empty string if it can."""
        backend = self._launcher.backend
        if request.network and not (backend.problem or backend.is_bubblewrap):
            return "srt cannot give a command the whole network"
        return backend.problem

    async def permission(self, arguments: Arguments, ctx: Context) -> Verdict:
        request = Request(**arguments)
        paths.locate(request.cwd, ctx)
        verdicts = on_every_path(ctx, writes=request.write or not self._is_confined(request))
        if request.unconfined:
            verdicts.append(ask(f"it runs unconfined: {permission.UNCONFINED}", every_time=True))
        elif problem := self._why_not_confinable(request):
            if self._must_confine:
                verdicts.append(deny(f"the shell's sandbox table cannot be enforced, since {problem}"))
            else:
                verdicts.append(ask(f"{permission.UNCONFINED}, since {problem}", risks=["unconfined"]))
        else:
            if "git" in request.command:
                plan = await in_thread(self._plan, request, ctx)
                verdicts += permission.verdicts_on_git(plan, ctx)
            verdicts.append(permission.verdict_on_flags(request, ctx))
        return paths.strictest(*verdicts)

    def _plan(self, request: Request, ctx: Context, predict: bool = True) -> Plan:
        conversation = self.conversations.find(ctx)
        own_files = set(conversation.own_files) if conversation else set()
        cwd = paths.locate_folder(request.cwd, ctx).path
        try:
            plan = Plan(Access.of(ctx, own_rules=False), request.command, cwd, request.write, own_files)
            if predict:
                plan.predict_git_changes(self._launcher.backend, self._launcher.programs(plan.root))
        except SandboxError as error:
            raise ToolError(f"The command cannot be confined: {error}.") from None
        return plan

    def describe(self, arguments: Arguments, ctx: Context) -> str:
        request = Request(**arguments)
        flags = [flag for flag in ("write", "network", "background") if arguments[flag]]
        if not self._is_confined(request):
            flags.append("unconfined")
        elif "git" in request.command:
            # A prompt shows only one reason, so the description names everything that the command gets.
            plan = self._plan(request, ctx)
            reasons = [permission.protected_files_reason(plan), permission.history_reason(plan)]
            flags += [reason for reason in reasons if reason]
        return f"running in {request.cwd} ({', '.join(flags) or 'read-only'}):\n{request.command}\n"

    async def bash(
        self,
        ctx: Context,
        command: Annotated[str, Meta(min_length=1, max_length=MAX_COMMAND_BYTES)],
        write: bool = False,
        network: bool = False,
        timeout: Annotated[float, Meta(gt=0, le=86_400)] | None = None,
        cwd: str = ".",
        background: bool = False,
        unconfined: bool = False,
    ) -> Result:
        """Run a bash command in the workspace, which it can read but not change, with no network or input.

        Set a flag only if the command needs it, since the user may be asked. Each command starts afresh,
        and all that it started ends with it. This conversation's commands share /tmp and a private
        localhost, so a background server and its clients need no flag.

        Args:
            command: One or more lines of bash.
            write: Let it change the workspace's files.
            network: Let it use the network, and this machine's localhost in place of the private one.
            timeout: In seconds. Left out, it is 120, or no limit in the background.
            cwd: A folder of the workspace.
            background: Return at once, with a job for job_output and job_stop.
            unconfined: Run it as the user, with all their files and logins. They are always asked.
        """
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"A command has at most {MAX_COMMAND_BYTES:,} bytes, and no NUL.")
        if background and ctx.is_one_shot:
            raise ToolError("A background job would end with this one call. Leave out background.")
        request = Request(command, write, network, unconfined, timeout, cwd, background)
        conversation = await self.conversations.open(ctx)
        conversation.active_calls += 1
        try:
            launch = await self._launch(request, conversation, ctx)
            if background:
                return await self._run_in_background(launch, conversation, ctx)
            return await self._run(launch, conversation, ctx)
        finally:
            conversation.active_calls -= 1

    async def _launch(self, request: Request, conversation: Conversation, ctx: Context) -> Launch:
        launcher = self._launcher
        if not self._is_confined(request):
            cwd = paths.locate_folder(request.cwd, ctx).path
            return await in_thread(launcher.unconfined, request, str(ctx.root), cwd)
        # A rule on a skill's files would mean nothing if a command could read them.
        is_restricted = any(rule.restricts for rule in ctx.rules("read_skill_file") + ctx.rules("load_skill"))
        skill_folders = [] if is_restricted else ctx.shared_folders

        def confine() -> Launch:
            # A prediction unlocks protected files, which takes a person's approval or the bypass mode.
            plan = self._plan(request, ctx, predict=ctx.approved or ctx.mode == "bypass")
            return launcher.confined(request, plan, conversation, skill_folders, ctx.tainted)

        try:
            if not request.network:
                await conversation.open_network(launcher.backend, launcher.hosts)
            return await in_thread(confine)
        except SandboxError as error:
            raise ToolError(f"The command cannot be confined: {error}.") from None

    async def _run(self, launch: Launch, conversation: Conversation, ctx: Context) -> Result:
        job = Job(launch, progress_to=ctx)
        await conversation.start(job, launch.request.timeout or TIMEOUT)
        try:
            await asyncio.wait([job.ended])
        finally:
            if not job.has_ended:
                await job.stop()
        return await _read_result(job, conversation, ctx)

    async def _run_in_background(self, launch: Launch, conversation: Conversation, ctx: Context) -> Result:
        self.conversations.make_room_for_job(ctx)
        job = Job(launch, progress_to=None)
        await conversation.start(job, launch.request.timeout)
        handle = f"job-{os.urandom(4).hex()}"
        conversation.jobs[handle] = job
        started = f"Started {handle}. Read it with job_output, and end it with job_stop."
        return Result(started, untrusted=bool(launch.untrusted_origin), origin=launch.untrusted_origin)

    async def job_output(
        self, ctx: Context, job: str, wait: Annotated[float, Meta(ge=0, le=100)] = 0
    ) -> Result:
        """Read what a background job has printed since you last did, and see whether it has ended.

        Args:
            job: The handle that bash gave.
            wait: How many seconds to wait for it to end.
        """
        conversation = await self._conversation_with(job, ctx)
        found = conversation.jobs[job]
        await asyncio.wait([found.ended], timeout=wait)
        return await _read_result(found, conversation, ctx)

    async def job_stop(self, ctx: Context, job: str) -> Result:
        """End a background job, with all that it started, and read the rest of its output.

        Args:
            job: The handle that bash gave.
        """
        conversation = await self._conversation_with(job, ctx)
        found = conversation.jobs[job]
        await found.stop()
        return await _read_result(found, conversation, ctx)

    async def _conversation_with(self, handle: str, ctx: Context) -> Conversation:
        conversation = await self.conversations.current(ctx)
        if conversation is None or handle not in conversation.jobs:
            raise ToolError(f"This conversation has no job {handle!r}.")
        return conversation


async def _read_result(job: Job, conversation: Conversation, ctx: Context) -> Result:
    result = job.read(for_script=ctx.in_script)
    origin = job.launch.untrusted_origin or await conversation.untrusted_origin()
    return result.replace(untrusted=bool(origin), origin=origin)
