"""This module collects the user's package indexes and certificates for a confined process, minus passwords.

Without these settings, a package manager would silently install from the public index.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from ferrule.system.sandbox.layout import home_folder

_INDEX_VARIABLE = re.compile(
    r"""(?x) PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|NO_INDEX|TRUSTED_HOST)
    | UV_(INDEX|DEFAULT_INDEX|INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|INDEX_STRATEGY|NATIVE_TLS)
    | (?i:npm_config_(@.+:)?registry) | YARN_(REGISTRY|NPM_REGISTRY_SERVER) | COREPACK_NPM_REGISTRY
    | GO(PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB) | CARGO_REGISTRIES_\w+_INDEX | CARGO_REGISTRY_DEFAULT"""
)
_CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "NPM_CONFIG_CAFILE",
    "npm_config_cafile",
)
# These files of the home folder hold index settings. For some, a variable can name another file instead.
_CONFIG_FILES = {
    ".npmrc": "NPM_CONFIG_USERCONFIG",
    ".config/pip/pip.conf": "PIP_CONFIG_FILE",
    ".config/uv/uv.toml": "UV_CONFIG_FILE",
    ".pip/pip.conf": None,
    ".yarnrc": None,
    ".yarnrc.yml": None,
    ".cargo/config.toml": None,
    ".config/go/env": None,
}
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]*@")
_SECRET_SETTING = re.compile(
    r"(?im)^[^=\n]*(?:auth(?!ors?\b)|token|passw|secret|\bkey|_key)[\w\"-]*\s*[=: ].*$"
)
_CERTIFICATE_SETTING = re.compile(r"""(?im)^\s*(?:cafile|cert|cainfo)\s*=\s*["']?(/[^"'\r\n]+)""")


class IndexSettings:
    """IndexSettings is a snapshot of the user's index and certificate settings.

    Args:
        env: The process's own variables. Index settings among them override the user's.
    """

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self.variables = _index_variables(os.environ) | _index_variables(env or {})
        self.files = _read_config_files()
        """This maps the path at which a package manager looks for a config file to that file's text."""

    @property
    def replacements(self) -> dict[str, bytes]:
        return {path: os.fsencode(text) for path, text in self.files.items()}

    @property
    def paths(self) -> list[str]:
        """Return the certificates and the folders of packages that the settings name."""
        paths = [self.variables.get(name, "") for name in (*_CERTIFICATE_VARIABLES, "PIP_FIND_LINKS")]
        for text in self.files.values():
            paths += _CERTIFICATE_SETTING.findall(text)
        return [os.path.normpath(path) for path in paths if os.path.isabs(path) and os.path.exists(path)]


def _index_variables(env: Mapping[str, str]) -> dict[str, str]:
    names = [name for name in env if _INDEX_VARIABLE.fullmatch(name) or name in _CERTIFICATE_VARIABLES]
    return {name: _LOGIN_IN_URL.sub("", env[name]) for name in names}


def _read_config_files() -> dict[str, str]:
    home = home_folder()
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.join(home, ".config")
    sources = {"/etc/pip.conf": "/etc/pip.conf"}
    for name, variable in _CONFIG_FILES.items():
        path = source = os.path.join(home, name)
        if variable and os.environ.get(variable):
            source = os.environ[variable]
        elif name.startswith(".config/"):
            source = os.path.join(config_home, name.removeprefix(".config/"))
        sources[path] = source
    texts = {}
    for path, source in sources.items():
        if os.path.isfile(source):
            with suppress(OSError), open(source, "rb") as file:
                texts[path] = _without_logins(file.read())
    return texts


@lru_cache(maxsize=32)
def _without_logins(data: bytes) -> str:
    return _SECRET_SETTING.sub("", _LOGIN_IN_URL.sub("", os.fsdecode(data)))
