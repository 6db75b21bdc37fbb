"""Recognise files that hold secrets, and files that configure programs that run later.

Paths are relative to the workspace, with forward slashes.
"""

import os
import re
from functools import cache

MAX_JUDGED_BYTES = 2_000_000
"""Only this much of a file is read to decide whether it is secret."""
GIT_COPIES = ("lfs", "rr-cache", "lost-found")
"""In these folders git keeps plain copies of files, without their names."""
# Case is ignored because macOS and Windows ignore it.
_SECRET = r"""(?xi)
    (?:^|/) \#? (?:
        (?: \.env (?: [._-] (?!(?:[^/]*[._-])?(?:example|sample|template|dist|defaults)$) [^/]* )?
          | [^/]+ \. (?:env|key|pem|p8|p12|pfx|ppk|jks|keystore|kdbx|tfstate)
          | id_(?:rsa|dsa|ecdsa|ed25519) (?![^/]*\.pub$) [^/]*
          | \.netrc | \.npmrc | \.pypirc | \.pgpass | \.git-credentials | \.htpasswd | \.vault-token
          | \.?credentials\.(?:json|toml) | secrets\.(?:json|toml|ya?ml) | \.docker/config\.json
          | \.git/(?:modules/.+/)?config
        ) (?: [~\#] | \.(?:bak|backup|old|orig|save|swp) | \ copy(?:\ \d+)? )? $  # Or a copy of one.
      | (?: \.ssh | \.gnupg | \.aws | \.azure | \.kube | \.config/(?:gcloud|gh) ) (?:/|$)
    )
"""
_PROTECTED = r"""(?xis)
    (?:^|/) (?:
        (?P<git> \.git/ (?: commondir | (?:(?:modules|worktrees)/.+/)? (?:hooks|config|config\.worktree) ) )
      | ferrule\.toml | \.?mcp\.json | mcp_config\.json | claude_desktop_config\.json | opencode\.json
      | \.claude | \.claude\.json | \.cursor | \.codex | \.gemini | \.goose | \.agents
      | \.vscode | \.idea | \.zed | \.devcontainer | \.github/workflows | \.gitlab-ci\.yml
      | \.husky | \.githooks | \.pre-commit-config\.yaml | \.gitconfig
      | \.envrc | \.bashrc | \.bash_profile | \.profile | \.zshrc | \.zshenv | \.zprofile
      | \.config/(?:autostart|ferrule|fish|git|goose|systemd) | \.local/(?:share|state)/ferrule
    ) (?:/|$)
"""
_GIT_COPY = rf"(?i)(?:^|/)\.git/(?:modules/.+/)?(?:{'|'.join(GIT_COPIES)})/"
_GIT_CREDENTIALS = rb"""(?xim)
    (?<=http://) [^/\s"]+ @ | (?<=https://) [^/\s"]+ @
  | ^ [ \t]* (?:extraheader|[\w-]*(?:token|password|pass|secret)) [ \t]* = .*
"""


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def looks_secret(name: str) -> bool:
    """Return whether a path has the name of a secret file, or is in a folder of secrets."""
    return bool(_compiled(_SECRET).search(name))


def is_secret(name: str, root: str | os.PathLike[str]) -> bool:
    """Return whether a file is secret, by its name and, for a few kinds of file, by its content."""
    if not looks_secret(name):
        return False
    path = os.path.join(root, name)
    if os.path.isdir(path):
        return looks_secret(f"{name}/")  # A folder named .env is a virtual environment.
    if not (may_be_harmless(path) and os.path.isfile(path) and os.access(path, os.R_OK)):
        return True
    with open(path, "rb") as file:
        return is_secret_version(name, file.read(MAX_JUDGED_BYTES))


def is_secret_version(name: str, data: bytes | None) -> bool:
    """Return whether a file with some content is secret. `data` is None if the content is not known."""
    if not looks_secret(name):
        return False
    if data is None or not may_be_harmless(name) or looks_secret(os.path.dirname(name) + "/"):
        return True
    if is_git_config(name):
        return without_credentials(data) != data
    if name.endswith(".npmrc"):
        return bool(re.search(rb"(?i)auth|passw|token|key|@\S+/", data))
    return b"-----BEGIN " not in data or b"PRIVATE KEY" in data


def may_be_harmless(name: str) -> bool:
    """Return whether a file is of a kind that often holds only certificates or settings."""
    return name.endswith((".pem", ".npmrc")) or is_git_config(name)


def is_git_config(path: str) -> bool:
    return bool(re.search(r"(?:^|/)\.git/(?:modules/.+/)?config$", path))


def is_git_copy(name: str) -> bool:
    """Return whether a path is in a folder where git keeps plain copies of files."""
    return ".git/" in name.lower() and bool(_compiled(_GIT_COPY).search(name))


def without_credentials(git_config: bytes) -> bytes:
    return re.sub(_GIT_CREDENTIALS, b"", git_config)


def is_git_setting(name: str) -> bool:
    """Return whether a path is one of a repository's hooks or config files."""
    match = protected(name)
    return match is not None and match["git"] is not None


def is_top_level_config(name: str) -> bool:
    """Return whether a path is protected configuration of the workspace itself, not of a nested project."""
    match = protected(name)
    return match is not None and match.start() == 0


def protected(name: str) -> re.Match[str] | None:
    """Return the part of a path that makes it configuration, if any. Git's own sets the group `git`."""
    return _compiled(_PROTECTED).search(name)
