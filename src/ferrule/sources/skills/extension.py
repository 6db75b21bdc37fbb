"""This module implements MCP's skills extension.

Every file is read as a resource, so the resource's rules and hooks apply here too.
"""

from collections.abc import Mapping
from contextlib import suppress
from mimetypes import guess_type
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from ferrule.core.data import Json
from ferrule.core.errors import NotFound, ToolError
from ferrule.sources.skills.folder import MAIN, MAX_BYTES, MAX_FILES, SkillFolder

if TYPE_CHECKING:
    from ferrule.mcp.server.request import Method, Request


def skill_uri(folder: SkillFolder, path: str = MAIN) -> str:
    return f"skill://{folder.slug}/{quote(path)}"


class SkillsExtension:
    """A SkillsExtension lists skill folders and their files to an MCP client."""

    id = "io.modelcontextprotocol/skills"

    def __init__(self, folders: Mapping[str, SkillFolder], loaded: list[SkillFolder]) -> None:
        self.folders = folders
        self.loaded = loaded
        """All loaded folders, including those that only a person may start, which are not resources."""
        self.settings: Json = {"directoryRead": True}
        self.methods: Mapping[str, Method] = {
            "skills/list": self.list_skills,
            "skills/get": self.get_skill,
            "resources/directory/read": self.read_directory,
        }

    async def list_skills(self, request: "Request") -> Json:
        from ferrule.mcp.server.methods import page

        result = page(request, "skills", list(self.folders), lambda slug: {"slug": slug})
        slugs = [item["slug"] for item in result["skills"]]
        result["skills"] = []
        for slug in slugs:
            with suppress(ToolError):  # A skill that this caller may not read is left out.
                result["skills"].append(await _skill_object(request, self.folders[slug]))
        return result

    async def get_skill(self, request: "Request") -> Json:
        from ferrule.mcp.server.methods import cacheable

        folder, path = self._resolve(request)
        if path != MAIN:
            raise NotFound(f"A skill's URI ends in its {MAIN}, as {skill_uri(folder)} does.")
        return cacheable(request, {"skill": await _skill_object(request, folder)})

    async def read_directory(self, request: "Request") -> Json:
        from ferrule.mcp.server.methods import page

        folder, path = self._resolve(request)
        prefix = f"{path}/" if path else ""
        children = {}
        for file in await _readable(request, folder, prefix):
            if file.startswith(prefix):
                name, slash, _ = file.removeprefix(prefix).partition("/")
                kind = "inode/directory" if slash else guess_type(name)[0] or "application/octet-stream"
                children[name] = {"uri": skill_uri(folder, prefix + name), "name": name, "mimeType": kind}
        if not children:
            raise NotFound(f"{path[:200]!r} is not a folder of the skill {folder.slug}.")
        return page(request, "resources", list(children.values()), dict)

    def _resolve(self, request: "Request") -> tuple[SkillFolder, str]:
        uri = request.param("uri", str)
        slug, _, path = uri.removeprefix("skill://").partition("/")
        if not uri.startswith("skill://") or slug not in self.folders:
            raise NotFound(f"There is no skill at {uri[:200]}.")
        return self.folders[slug], unquote(path)


async def _skill_object(request: "Request", folder: SkillFolder) -> Json:
    from hashlib import sha256

    contents = await _readable(request, folder)
    manifest = [
        {"uri": skill_uri(folder, path), "digest": f"sha256:{sha256(data).hexdigest()}", "size": len(data)}
        for path, data in contents.items()
    ]
    return {"uri": skill_uri(folder), "frontmatter": folder.served_front_matter, "resources": manifest}


async def _readable(request: "Request", folder: SkillFolder, prefix: str = "") -> dict[str, bytes]:
    """Return the served contents of the files that this caller may read without approval.

    Files beyond the extension's limits are left out.
    """
    contents = {MAIN: await _read(request, folder, MAIN)}
    bytes_left = MAX_BYTES - len(contents[MAIN])
    for path in folder.files()[: MAX_FILES - 1]:
        with suppress(ToolError, OSError):
            if path.startswith(prefix) and (folder.folder / path).stat().st_size <= bytes_left:
                contents[path] = await _read(request, folder, path)
                bytes_left -= len(contents[path])
    return contents


async def _read(request: "Request", folder: SkillFolder, path: str) -> bytes:
    documents = await request.session.read(skill_uri(folder, path))
    return b"".join(document.blob or (document.text or "").encode() for document in documents)
