"""The shell's tools, and what their flags mean to the policy."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta

from ferrule import Context, Result, ToolError, Verdict, allow, ask, deny
from ferrule.builtin.shell.aftermath import Aftermath, untrusted_source
from ferrule.builtin.shell.git_history import Histories
from ferrule.builtin.shell.git_settings import GitSettings
from ferrule.builtin.shell.jobs import Job
from ferrule.builtin.shell.sandbox import Sandbox
from ferrule.builtin.shell.syntax import runs_git, subjects
from ferrule.workspace import paths
from ferrule.workspace.access import Access, on_every_path
from ferrule.workspace.paths import Arguments
from ferrule.workspace.survey import Findings, Survey, survey_of

TIMEOUT = 120
MAX_JOBS = 32
MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB in one argument.
_QUIET = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
    "PYTHONUNBUFFERED": "1",
}
_TOOLCHAIN_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT", "RUSTUP_HOME", "PYENV_VERSION")
_NETWORK_VARIABLES = (
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
)


class Shell:
    def __init__(self) -> None:
        self.sandbox = Sandbox()
        self._histories = Histories(self.sandbox)
        self._jobs: dict[str, Job] = {}

    async def lifespan(self) -> AsyncIterator[None]:
        yield
        await asyncio.gather(*(job.stop() for job in self._jobs.values()))
        self._jobs.clear()

    def is_networked(self, arguments: Arguments) -> bool:
        return bool(arguments["network"] or self.sandbox.problem)

    def is_read_only(self, arguments: Arguments) -> bool:
        return not (arguments["write"] or self.is_networked(arguments))

    async def permission(self, arguments: Arguments, ctx: Context) -> Verdict:
        paths.locate(arguments["cwd"], ctx)
        by_rule = on_every_path(ctx, writes=bool(arguments["write"] or self.sandbox.problem))
        verdict = self._by_flags(arguments, ctx)
        needs_history = self._needs_history(arguments["command"], arguments["write"])
        if needs_history and (concerns := await asyncio.to_thread(self._concerns, ctx)):
            reason = "; ".join(filter(None, [verdict.reason, f"it can read git's history, and {concerns}"]))
            verdict = ask(reason)
            # Like a secret file, history is opened by a person or a rule, and never by a mode.
            if ctx.mode == "bypass" and not _is_allowed(arguments["command"], ctx):
                verdict = deny(
                    f"{reason}. To allow it, the user can pass a rule such as --allow 'bash(git *)'"
                )
        return paths.strictest(*by_rule, verdict)

    def _needs_history(self, command: str, write: bool) -> bool:
        """git can change a repository only if it has the whole of it."""
        return write and not self.sandbox.problem and runs_git(command)

    def _concerns(self, ctx: Context) -> str:
        survey = _survey(ctx)
        return "; ".join(self._histories.concerns(survey.access, survey.take()))

    def _by_flags(self, arguments: Arguments, ctx: Context) -> Verdict:
        if self.sandbox.problem:
            return ask(f"it can change any file and use the network, since {self.sandbox.problem}")
        if arguments["network"]:
            return ask("it can use the network" + " and change the workspace" * arguments["write"])
        if arguments["write"] and arguments["background"]:
            # It could swap a file for a link between another tool's check and its use.
            return ask("it can go on changing the workspace while other calls run")
        if arguments["write"] and ctx.mode != "accept_edits":
            return ask("it can change the workspace")
        return allow()

    def describe(self, arguments: Arguments, ctx: Context) -> str:
        flags = [flag for flag in ("write", "network", "background") if arguments[flag]]
        flags += ["unconfined"] * bool(self.sandbox.problem)
        # After untrusted input, the prompt gives that as its reason, and must still name the files.
        names_files = ctx.tainted and self._needs_history(arguments["command"], arguments["write"])
        if names_files and (concerns := self._concerns(ctx)):
            flags.append(f"with git's history: {concerns}")
        return f"running in {arguments['cwd']} ({', '.join(flags) or 'read-only'}):\n{arguments['command']}\n"

    async def bash(
        self,
        ctx: Context,
        command: Annotated[str, Meta(min_length=1, max_length=MAX_COMMAND_BYTES)],
        write: bool = False,
        network: bool = False,
        timeout: Annotated[float, Meta(gt=0, le=86_400)] | None = None,
        cwd: str = ".",
        background: bool = False,
    ) -> Result:
        """Run a bash command in the workspace, which it can read but not change, with no network or input.

        Set a flag only if the command needs it, since the user may be asked. Each command starts afresh,
        with an empty /tmp, and all that it started ends with it.

        Args:
            command: One or more lines of bash.
            write: Let it change the workspace's files.
            network: Let it use the network, this machine's own servers included.
            timeout: In seconds. Left out, it is 120, or no limit in the background.
            cwd: A folder of the workspace.
            background: Return at once, with a job for job_output and job_stop.
        """
        folder = paths.locate_folder(cwd, ctx)
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"A command has at most {MAX_COMMAND_BYTES:,} bytes, and no NUL.")
        job = Job(command, write, network, confined=not self.sandbox.problem)
        if background:
            self._make_room(ctx)
            await self._start(job, folder.path, timeout, ctx)
            handle = f"job-{os.urandom(4).hex()}"
            self._jobs[handle] = job
            await ctx.records("job").put(handle, "started")
            started = f"Started {handle}. Read it with job_output, and end it with job_stop."
            # Commands can read what it downloads, and not every way of showing a marked file is noticed.
            return Result(started, untrusted=network or not job.confined, origin=command)
        job.watcher = ctx
        await self._start(job, folder.path, timeout or TIMEOUT, ctx)
        try:
            await asyncio.wait([job.ended])
        finally:
            if not job.ended.done():
                await job.stop()
        return await _report(job, ctx)

    async def job_output(
        self, ctx: Context, job: str, wait: Annotated[float, Meta(ge=0, le=100)] = 0
    ) -> Result:
        """Read what a background job has printed since you last did, and see whether it has ended.

        Args:
            job: The handle that bash gave.
            wait: How many seconds to wait for it to end.
        """
        found = await self._find(job, ctx)
        await asyncio.wait([found.ended], timeout=wait)
        return await _report(found, ctx)

    async def job_stop(self, ctx: Context, job: str) -> Result:
        """End a background job, with all that it started, and read the rest of its output.

        Args:
            job: The handle that bash gave.
        """
        found = await self._find(job, ctx)
        await found.stop()
        return await _report(found, ctx)

    async def _find(self, handle: str, ctx: Context) -> Job:
        if handle not in self._jobs or not await ctx.records("job").get(handle):
            raise ToolError(f"This conversation has no job {handle!r}.")
        return self._jobs[handle]

    def _make_room(self, ctx: Context) -> None:
        if ctx.is_one_shot:
            raise ToolError("A background job would end with this one call. Leave out background.")
        ended = [handle for handle, job in self._jobs.items() if job.ended.done()]
        if len(self._jobs) - len(ended) >= MAX_JOBS:
            raise ToolError(f"{MAX_JOBS} jobs are running. End one with job_stop.")
        for handle in ended[:-MAX_JOBS]:
            del self._jobs[handle]

    async def _start(self, job: Job, cwd: str, timeout: float | None, ctx: Context) -> None:
        survey = _survey(ctx)
        # One pipe keeps errors in order with the output.
        words = [
            "bash" if job.confined else shutil.which("bash") or "bash",
            "-c",
            f"exec 2>&1; {job.command}",
        ]
        names = _TOOLCHAIN_VARIABLES + _NETWORK_VARIABLES * (job.network or not job.confined)
        env = _QUIET | {name: os.environ[name] for name in names if name in os.environ}

        def confine() -> Findings:
            findings = survey.take()
            if not self._needs_history(job.command, job.write):
                job.git_notes = self._histories.cover(survey.access, findings)
            if job.write or "git" in job.command:
                settings = GitSettings(ctx.root)
                env.update(settings.environment())
                findings.stand_ins |= settings.stand_ins()
            words[:0] = self.sandbox.wrap(ctx.root, cwd, findings, job.write, job.network)
            return findings

        before = await asyncio.to_thread(confine) if job.confined else None
        aftermath = None
        if job.write or not job.confined:
            is_untrusted = job.network or ctx.tainted or not job.confined
            aftermath = await asyncio.to_thread(Aftermath, survey, before, job.command, is_untrusted)
        await job.start(words, cwd, env, timeout, aftermath)


def _survey(ctx: Context) -> Survey:
    return survey_of(Access.of(ctx, own_rules=False))


def _is_allowed(command: str, ctx: Context) -> bool:
    rules = [rule for rule in ctx.rules() if not rule.restricts]
    return all(any(rule.matches(subject) for rule in rules) for subject in subjects(command))


async def _report(job: Job, ctx: Context) -> Result:
    result = job.read()
    if job.network or not job.confined:
        return result.replace(untrusted=True, origin=job.command)
    origin = await asyncio.to_thread(untrusted_source, str(ctx.root), job.command, result.text)
    return result.replace(untrusted=bool(origin), origin=origin)
