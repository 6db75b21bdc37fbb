"""Tools that run a program, with no shell between the model and it."""

import os
import shlex
import shutil
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ferrule.core.context import Context
from ferrule.core.data import Json, as_sequence, preview, to_text
from ferrule.core.errors import DefinitionError, SetupError, ToolError
from ferrule.core.masking import is_secret_name
from ferrule.core.names import suggest
from ferrule.core.result import Result
from ferrule.core.schema.parameter import Parameter
from ferrule.core.subject import Subject
from ferrule.core.tool import Tool, ToolOptions
from ferrule.core.verdict import Verdict, allow, deny
from ferrule.sources.command.line import CommandLine, Piece, Template
from ferrule.sources.config.variables import Variables
from ferrule.sources.credentials import Credentials
from ferrule.system.process import Child, Completed, Start, run_to_end
from ferrule.system.sandbox.table import Sandbox
from ferrule.system.tasks import maybe_await

if TYPE_CHECKING:
    from ferrule.workspace.confinement import Confinement

TIMEOUT = 30
_PYTHON_TYPES: Json = {"string": str, "integer": int, "number": int | float, "boolean": bool}
_PYTHON_TYPES |= {"array": list | tuple, "object": dict}


class Settings(Struct, forbid_unknown_fields=True):
    """What makes a command, as against any other tool."""

    command: list[Piece]
    parameters: dict[str, Parameter] = {}
    cwd: str = "."
    env: dict[str, str | int] = {}
    stdin: str = ""
    ok_exit_codes: list[int] = []
    allow_options: list[str] = []
    paths: list[str] = []
    sandbox: Sandbox | None = None


class Command:
    def __init__(self, name: str, settings: Settings, options: Json) -> None:
        self.name, self.settings, self.options = name, settings, options
        program, *pieces = settings.command or [""]
        if not (program and isinstance(program, str)) or Template(program).names:
            raise DefinitionError(f"Tool {name!r}", ["the command must start with a program's fixed name"])
        self.program = os.path.expanduser(program)
        self.timeout = options.pop("timeout", TIMEOUT)
        parameters = settings.parameters.items()
        lists = [key for key, each in parameters if each.type == "array"]
        choices = {key: _choices(each) for key, each in parameters}
        self.line = CommandLine(program, pieces, lists, settings.allow_options, choices)
        self._unset = ""
        self.env = {key: Template(str(value), self._expand) for key, value in settings.env.items()}
        self.stdin = Template(settings.stdin)
        self._found: str | None = None
        self._confinements: dict[str, Confinement] = {}
        """By working folder."""
        self._own_words = 1 + len(list(takewhile(_is_fixed, pieces)))

    def tool(self) -> Tool:
        if problems := self._problems():
            raise DefinitionError(f"Tool {self.name!r}", problems)
        parameters, enabled = self.settings.parameters, self.options.get("enabled", True)
        for flag in self.line.conditions:
            parameters[flag].required = bool(parameters[flag].required)
        fields: Json = {"description": f"Run {os.path.basename(self.program)}.", "describe": self.describe}
        if self.settings.paths:
            fields["subject"] = self.subjects
        if self.settings.sandbox:
            from ferrule.workspace.confinement import trust_flags

            has_credentials = any("${" in template.text for template in self.env.values())
            fields |= trust_flags(
                self.settings.sandbox, has_credentials or any(map(is_secret_name, self.env))
            )
        fields |= self.options
        if self.settings.paths:
            fields["permission"] = self.permission
        if obstacle := self._obstacle():
            fields["why_disabled"] = obstacle
            fields["enabled"] = lambda: not self._obstacle() and (enabled() if callable(enabled) else enabled)
        # The command keeps its own time, so that what it printed before the deadline is not lost.
        tool = Tool(self.name, handler=self.run, parameters=parameters, timeout=self.timeout, **fields)
        return tool.replace(timeout=self.timeout and self.timeout + 5)

    def _problems(self) -> list[str]:
        settings, known = self.settings, self.settings.parameters
        used = self.line.names + self.line.conditions
        used += [name for template in (self.stdin, *self.env.values()) for name in template.names]
        problems = self.line.problems + [
            f"{name!r} is not one of its parameters.{suggest(name, known)}"
            for name in dict.fromkeys(used + settings.allow_options + settings.paths)
            if name not in known
        ]
        if Template(settings.cwd).names:
            problems.append("cwd cannot take a parameter. Pass the folder as an argument")
        problems += [f"parameter {name!r} is never used" for name in known if name not in used]
        problems += [
            f"the default of {name!r} is not of type {each.type}"
            for name, each in known.items()
            if each.default is not None and not isinstance(each.default, _PYTHON_TYPES[each.type])
        ]
        options = ToolOptions.__optional_keys__
        return problems + [
            f"unknown option {key!r}.{suggest(key, [*options, *Settings.__struct_fields__])}"
            for key in self.options
            if key not in options
        ]

    def _expand(self, text: str) -> str:
        try:
            return str(Variables().expand(text))
        except SetupError as error:
            self._unset = str(error)
            return text

    def _locate(self) -> str | None:
        if self._found is None:
            found = shutil.which(self.program, path=self.env["PATH"].fill({}) if "PATH" in self.env else None)
            self._found = found and os.path.abspath(found)
        return self._found

    def _obstacle(self) -> str:
        """Why the command cannot run, if it cannot."""
        if self._unset or self._locate():
            return self._unset
        if not os.path.dirname(self.program):
            return f"The program {self.program} is not installed, or not on the PATH."
        if os.path.isfile(self.program):
            return f"{self.program} is not executable. Use chmod +x, or put its interpreter before it."
        return f"The program {self.program} does not exist."

    def _folder(self, ctx: Context) -> str:
        return os.path.join(ctx.root, os.path.expanduser(self.settings.cwd))

    def _arguments(self, values: Json, ctx: Context) -> list[str]:
        self.line.check_places(values, self.settings.paths)
        # Windows runs a batch file through its shell, whatever the caller asks for.
        is_batch_file = (self._found or "").lower().endswith((".bat", ".cmd"))
        return self.line.arguments(values, self._folder(ctx), is_batch_file)

    def describe(self, values: Json, ctx: Context) -> str:
        """The line that will run. Long words are cut one by one, so that none can hide another."""
        words = [word if len(word) <= 500 else f"{word[:500]}…" for word in self._arguments(values, ctx)]
        line = shlex.join([self.program, *words])
        for key, template in reversed(self.env.items()):
            if template.is_complete(values):
                line = f"{key}={preview(Template(template.text).fill(values), 500)} {line}"
        line += f" < {preview(self.stdin.fill(values), 500)}" if self.settings.stdin else ""
        return line if self.settings.cwd == "." else f"{line} (in {self.settings.cwd})"

    def subjects(self, values: Json, ctx: Context) -> list[Subject]:
        given = (each for name in self.settings.paths for each in as_sequence(values.get(name, ())))
        return [Subject.path(os.path.join(self._folder(ctx), to_text(each)), ctx.root) for each in given]

    async def permission(self, values: Json, ctx: Context) -> Verdict:
        for subject in self.subjects(values, ctx):
            if os.path.isabs(subject.text):
                return deny(f"{subject.text} is outside the workspace")
        own = self.options.get("permission")
        return await maybe_await(own(values, ctx)) if own else allow()

    async def run(self, values: Json, ctx: Context) -> Result:
        if self.settings.sandbox is None:
            return await self._run(values, ctx)
        from ferrule.workspace.confinement import Confinement

        folder = self._folder(ctx)
        if folder not in self._confinements:
            self._confinements[folder] = Confinement(self.name, self.settings.sandbox, folder)
        confinement = self._confinements[folder]
        start = partial(confinement.start, own_words=self._own_words)
        run = partial(self._run, values, ctx, start)
        return await confinement.follow(run, ctx.tainted, self.options.get("read_only") is True)

    async def _run(self, values: Json, ctx: Context, start: Start | None = None) -> Result:
        command = [self._locate() or self.program, *self._arguments(values, ctx)]
        env = {key: each.fill(values) for key, each in self.env.items() if each.is_complete(values)}
        try:
            start = start or partial(Child.start, cwd=self._folder(ctx))
            done = await run_to_end(partial(start, command, env=env), self.stdin.fill(values), self.timeout)
        except (OSError, ValueError) as error:
            raise ToolError(f"{self.program} could not be started: {error}") from None
        credentials = Credentials((key, env[key]) for key, each in self.env.items() if not each.names)
        done.stdout, done.stderr = map(credentials.hidden_in, (done.stdout, done.stderr))
        return self._result(done)

    def _result(self, done: Completed) -> Result:
        parts = [done.stdout, done.stderr and f"[stderr]\n{done.stderr}"]
        if done.timed_out:
            parts.append(f"[timed out after {self.timeout:g} s]")
        elif done.exit_code:
            parts.append(f"[exit code {done.exit_code}]")
        *before, last = [part for part in parts if part] or ["[no output]"]
        text = "".join(part.removesuffix("\n") + "\n" for part in before) + last
        value = {"stdout": done.stdout, "stderr": done.stderr, "exit_code": done.exit_code}
        failed = done.timed_out or done.exit_code not in (0, *self.settings.ok_exit_codes)
        return Result(text, value=value, structured=value, is_error=failed)


def _is_fixed(piece: Piece) -> bool:
    return isinstance(piece, str) and not Template(piece).names


def _choices(parameter: Parameter) -> list[Any]:
    """The values that the author wrote, and so means to be passed as they are."""
    own = [*(parameter.enum or ()), *as_sequence(parameter.default)]
    return own + _choices(parameter.items) if parameter.items else own
