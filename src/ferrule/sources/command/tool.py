"""This module runs a command tool's program, with no shell between the model and the program."""

import os
import shlex
import shutil
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from ferrule.core.context import Context
from ferrule.core.data import Json, as_sequence, preview, to_text
from ferrule.core.errors import DefinitionError, SetupError, ToolError
from ferrule.core.masking import Credentials, is_secret_name
from ferrule.core.names import suggest
from ferrule.core.result import Result
from ferrule.core.schema.parameter import Parameter
from ferrule.core.subject import Subject
from ferrule.core.tool import Tool, ToolOptions
from ferrule.core.verdict import Verdict, allow, deny
from ferrule.sources.command.line import CommandLine, Piece, Template
from ferrule.sources.config.variables import Variables
from ferrule.system.process import MAX_OUTPUT, Child, Completed, Start, run_to_end
from ferrule.system.sandbox.table import Sandbox
from ferrule.system.tasks import maybe_await

if TYPE_CHECKING:
    from ferrule.workspace.confinement import Confinement

TIMEOUT = 30
MAX_SHOWN_CHARACTERS = 500
_PYTHON_TYPES: Json = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list | tuple,
    "object": dict,
}


class Settings(Struct, forbid_unknown_fields=True):
    """Settings holds the keys that only command tools have."""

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
    """A Command builds one command tool from its settings, and handles that tool's calls."""

    def __init__(self, name: str, settings: Settings, options: Json) -> None:
        self.name = name
        self.settings = settings
        self.options = options
        program, *pieces = settings.command or [""]
        if not (program and isinstance(program, str)) or Template(program).names:
            raise DefinitionError(f"Tool {name!r}", ["the command must start with a program's fixed name"])
        self.program = os.path.expanduser(program)
        self.timeout = options.pop("timeout", TIMEOUT)
        parameters = settings.parameters.items()
        lists = [key for key, parameter in parameters if parameter.type == "array"]
        choices = {key: _choices(parameter) for key, parameter in parameters}
        self.line = CommandLine(program, pieces, lists, settings.allow_options, choices)
        self._missing_variable = ""
        self.env = {key: Template(str(value), self._expand) for key, value in settings.env.items()}
        self.stdin = Template(settings.stdin)
        self._program_path: str | None = None
        self._confinements: dict[str, Confinement] = {}
        """These are keyed by the working folder."""
        self._fixed_length = 1 + len(list(takewhile(_is_fixed, pieces)))
        """This counts the words at the start of the command that are the same in every call."""

    def tool(self) -> Tool:
        if problems := self._problems():
            raise DefinitionError(f"Tool {self.name!r}", problems)
        parameters = self.settings.parameters
        for flag in self.line.conditions:
            parameters[flag].required = bool(parameters[flag].required)
        fields: Json = {"description": f"Run {os.path.basename(self.program)}.", "describe": self.describe}
        if self.settings.paths:
            fields["subject"] = self.subjects
            fields["follows_rules_of"] = ("read_file",)
        if self.settings.sandbox:
            from ferrule.workspace.confinement import trust_flags

            has_credentials = any(
                is_secret_name(key) or "${" in value.text for key, value in self.env.items()
            )
            fields |= trust_flags(self.settings.sandbox, has_credentials)
        fields |= self.options
        if self.settings.paths:
            fields["permission"] = self.permission
        if reason := self._why_disabled():
            fields["why_disabled"] = reason
            fields["enabled"] = self._is_enabled
        tool = Tool(self.name, handler=self.run, parameters=parameters, timeout=self.timeout, **fields)
        if not self.timeout:
            return tool
        # The command's own timeout must come first, so that what it has printed is not lost.
        return tool.replace(timeout=self.timeout + 5)

    def _is_enabled(self) -> bool:
        if self._why_disabled():
            return False
        enabled = self.options.get("enabled", True)
        return bool(enabled() if callable(enabled) else enabled)

    def _problems(self) -> list[str]:
        settings = self.settings
        known = settings.parameters
        used = self.line.names + self.line.conditions
        used += [name for template in (self.stdin, *self.env.values()) for name in template.names]
        problems = list(self.line.problems)
        for name in dict.fromkeys(used + settings.allow_options + settings.paths):
            if name not in known:
                problems.append(f"{name!r} is not one of its parameters.{suggest(name, known)}")
        if Template(settings.cwd).names:
            problems.append("cwd cannot take a parameter. Pass the folder as an argument")
        problems += [f"parameter {name!r} is never used" for name in known if name not in used]
        for name, parameter in known.items():
            default = parameter.default
            if default is not None and not isinstance(default, _PYTHON_TYPES[parameter.type]):
                problems.append(f"the default of {name!r} is not of type {parameter.type}")
        options = ToolOptions.__optional_keys__
        for key in self.options:
            if key not in options:
                suggestion = suggest(key, [*options, *Settings.__struct_fields__])
                problems.append(f"unknown option {key!r}.{suggestion}")
        return problems

    def _expand(self, text: str) -> str:
        try:
            return str(Variables().expand(text))
        except SetupError as error:
            self._missing_variable = str(error)
            return text

    def _locate(self) -> str | None:
        if self._program_path is None:
            folders = self.env["PATH"].fill({}) if "PATH" in self.env else None
            if found := shutil.which(self.program, path=folders):
                self._program_path = os.path.abspath(found)
        return self._program_path

    def _why_disabled(self) -> str:
        """Return why the command cannot run, or an empty string if it can."""
        if self._missing_variable:
            return self._missing_variable
        if self._locate():
            return ""
        if not os.path.dirname(self.program):
            return f"The program {self.program} is not installed, or not on the PATH."
        if os.path.isfile(self.program):
            return f"{self.program} is not executable. Use chmod +x, or put its interpreter before it."
        return f"The program {self.program} does not exist."

    def _folder(self, ctx: Context) -> str:
        return os.path.join(ctx.root, os.path.expanduser(self.settings.cwd))

    def _arguments(self, values: Json, ctx: Context) -> list[str]:
        self.line.check_positions(values, self.settings.paths)
        # Windows runs a batch file through its shell, whatever the caller asks for.
        is_batch_file = (self._program_path or "").lower().endswith((".bat", ".cmd"))
        return self.line.arguments(values, self._folder(ctx), is_batch_file)

    def describe(self, values: Json, ctx: Context) -> str:
        """Return the line that will run. Each argument is shortened separately, so none can hide another."""
        line = shlex.join([self.program, *map(_shortened, self._arguments(values, ctx))])
        for key, template in reversed(self.env.items()):
            if template.is_complete(values):
                line = f"{key}={preview(Template(template.text).fill(values), MAX_SHOWN_CHARACTERS)} {line}"
        if self.settings.stdin:
            line += f" < {preview(self.stdin.fill(values), MAX_SHOWN_CHARACTERS)}"
        if self.settings.cwd != ".":
            line += f" (in {self.settings.cwd})"
        return line

    def subjects(self, values: Json, ctx: Context) -> list[Subject]:
        paths = [path for name in self.settings.paths for path in as_sequence(values.get(name, ()))]
        subjects = [self._subject(to_text(path), ctx) for path in paths]
        for start, path in self.line.built_paths(values, self.settings.paths):
            # An author may choose a folder outside the workspace. The value's own check keeps it below that.
            starts_outside = os.path.isabs(self._subject(start or ".", ctx).text)
            if path not in paths and not starts_outside:
                subjects.append(replace(self._subject(path, ctx), incidental=True))
        return subjects

    def _subject(self, path: str, ctx: Context) -> Subject:
        return Subject.path(os.path.join(self._folder(ctx), path), ctx.root)

    async def permission(self, values: Json, ctx: Context) -> Verdict:
        """Judge each path as the file tools would for reading it, since the program may print the file."""
        from ferrule.workspace.access import Access
        from ferrule.workspace.paths import strictest

        verdicts = []
        access = Access.of(ctx)
        for subject in self.subjects(values, ctx):
            if os.path.isabs(subject.text):
                return deny(f"{subject.text} is outside the workspace")
            names = [name for name in (subject.text, *subject.aliases) if not os.path.isabs(name)]
            verdicts.append(access.to_read(*names))
        if permission := self.options.get("permission"):
            verdicts.insert(0, await maybe_await(permission(values, ctx)))
        return strictest(*verdicts, allow())

    async def run(self, values: Json, ctx: Context) -> Result:
        if self.settings.sandbox is None:
            return await self._run(values, ctx)
        from ferrule.workspace.confinement import Confinement

        folder = self._folder(ctx)
        if folder not in self._confinements:
            self._confinements[folder] = Confinement(self.name, self.settings.sandbox, folder)
        confinement = self._confinements[folder]
        confinement.add_rules(ctx.root, ctx.rules)
        start = partial(confinement.start, fixed_length=self._fixed_length)
        run = partial(self._run, values, ctx, start)
        return await confinement.follow(run, ctx.tainted, self.options.get("read_only") is True)

    async def _run(self, values: Json, ctx: Context, start: Start | None = None) -> Result:
        command = [self._locate() or self.program, *self._arguments(values, ctx)]
        env = {
            key: template.fill(values) for key, template in self.env.items() if template.is_complete(values)
        }
        try:
            start = start or partial(Child.start, cwd=self._folder(ctx))
            done = await run_to_end(partial(start, command, env=env), self.stdin.fill(values), self.timeout)
        except (OSError, ValueError) as error:
            raise ToolError(f"{self.program} could not be started: {error}") from None
        if done.is_cut and ctx.in_script:  # A script would compute with the rest as if it were all.
            raise ToolError(f"{self.program} ran, but printed over {MAX_OUTPUT:,} bytes. Ask it for less.")
        credentials = Credentials((key, env[key]) for key, template in self.env.items() if not template.names)
        done.stdout = credentials.mask(done.stdout)
        done.stderr = credentials.mask(done.stderr)
        return self._result(done)

    def _result(self, done: Completed) -> Result:
        parts = [done.stdout] if done.stdout else []
        if done.stderr:
            parts.append(f"[stderr]\n{done.stderr}")
        if done.timed_out:
            parts.append(f"[timed out after {self.timeout:g} s]")
        elif done.exit_code:
            parts.append(f"[exit code {done.exit_code}]")
        *before, last = parts or ["[no output]"]
        text = "".join(part.removesuffix("\n") + "\n" for part in before) + last
        value = {"stdout": done.stdout, "stderr": done.stderr, "exit_code": done.exit_code}
        failed = done.timed_out or done.exit_code not in (0, *self.settings.ok_exit_codes)
        return Result(text, value=value, structured=value, is_error=failed)


def _shortened(argument: str) -> str:
    if len(argument) <= MAX_SHOWN_CHARACTERS:
        return argument
    return f"{argument[:MAX_SHOWN_CHARACTERS]}…"


def _is_fixed(piece: Piece) -> bool:
    return isinstance(piece, str) and not Template(piece).names


def _choices(parameter: Parameter) -> list[Any]:
    """Return the values that the author wrote, which are therefore passed without checks."""
    choices = list(parameter.enum or ())
    choices += as_sequence(parameter.default)
    if parameter.items:
        choices += _choices(parameter.items)
    return choices
