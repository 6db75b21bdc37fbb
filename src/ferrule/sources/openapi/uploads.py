"""This module gets the files that a request uploads.

A file is given in the arguments, or read from the workspace under the files skill's policy.
"""

import os
from pathlib import Path
from typing import Any

import msgspec

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import NotFound, Refused, ToolError
from ferrule.system.threads import in_thread

_FIELDS = {
    "path": "A file in the workspace.",
    "text": "The content, as text.",
    "base64": "The content, as Base64.",
    "filename": "",
    "media_type": "",
}
FILE_SCHEMA: Json = {
    "description": "A file: its text, or an object with one of path, text and base64.",
    "anyOf": [
        {"type": "string"},
        {
            "type": "object",
            "properties": {name: {"type": "string", "description": note} for name, note in _FIELDS.items()},
            "additionalProperties": False,
        },
    ],
}


class _FileArgument(msgspec.Struct, forbid_unknown_fields=True):
    path: str | None = None
    text: str | None = None
    base64: bytes | None = None
    filename: str = ""
    media_type: str = ""


class Upload(msgspec.Struct):
    data: bytes
    filename: str
    media_type: str


class Uploads:
    """Uploads gets the files for one call, and records whether any came from the workspace."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.read_workspace = False

    async def get(self, name: str, value: Any, declared_type: str) -> Upload:
        from mimetypes import guess_type

        given = self._parse_argument(name, value)
        if [given.path, given.text, given.base64].count(None) != 2:
            raise ToolError(f"{name}: give exactly one of path, text and base64.")
        if given.path:
            data = await self._read(given.path)
        else:
            data = given.base64 or (given.text or "").encode()
        filename = given.filename or Path(given.path or name).name
        exact_type = "" if "*" in declared_type or "," in declared_type else declared_type
        media_type = given.media_type or exact_type or guess_type(filename)[0] or "application/octet-stream"
        return Upload(data, filename, media_type)

    def _parse_argument(self, name: str, value: Any) -> _FileArgument:
        try:
            if not isinstance(value, str):
                return msgspec.convert(value, _FileArgument)
            # Models and command lines send the object as JSON text, which the schema takes for a string.
            given = msgspec.json.decode(value, type=_FileArgument)
            if given != _FileArgument():
                return given
        except msgspec.DecodeError as error:
            if not isinstance(value, str):
                raise ToolError(f"{name}: {error}") from None
        if "\n" not in value and os.path.isfile(self._ctx.root / value.removeprefix("@")):
            raise ToolError(
                f'{name}: this could be a path or the content. Write {{"path": …}} or {{"text": …}}.'
            )
        return _FileArgument(text=value)

    async def _read(self, path: str) -> bytes:
        from ferrule.workspace import paths

        try:
            await self._ctx.authorize({"path": path}, "read_file")
        except NotFound:
            raise Refused(
                "Uploading by path needs the files skill, whose rules decide what may be read. "
                "Give the content as text or base64."
            ) from None
        # The `read_file` that was authorized may be another skill's, so the path is checked here too.
        verdict = paths.may_read(path, self._ctx)
        if verdict.effect == "deny":
            raise Refused(verdict.reason)
        self.read_workspace = True
        return await in_thread(paths.read, paths.locate(path, self._ctx))
