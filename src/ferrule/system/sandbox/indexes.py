"""The user's package indexes and certificates, as a confined process gets them: without passwords.

A package manager that lacked them would install from the public index, and say nothing.
"""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ferrule.system.sandbox.table import Host
from ferrule.system.sandbox.view import home_folder

_INDEX_VARIABLE = re.compile(
    r"""(?x) PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|NO_INDEX|TRUSTED_HOST)
    | UV_(INDEX|DEFAULT_INDEX|INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|INDEX_STRATEGY|NATIVE_TLS)
    | (?i:npm_config_(@.+:)?registry) | YARN_(REGISTRY|NPM_REGISTRY_SERVER) | COREPACK_NPM_REGISTRY
    | GO(PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB) | CARGO_REGISTRIES_\w+_INDEX | CARGO_REGISTRY_DEFAULT"""
)
_CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("PIP_CERT", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "NPM_CONFIG_CAFILE", "npm_config_cafile"),
)
# By where a program looks in the home, the variable that can name another file.
_FILES = {
    ".npmrc": "NPM_CONFIG_USERCONFIG",
    ".config/pip/pip.conf": "PIP_CONFIG_FILE",
    ".config/uv/uv.toml": "UV_CONFIG_FILE",
    **dict.fromkeys((".pip/pip.conf", ".yarnrc", ".yarnrc.yml", ".cargo/config.toml", ".config/go/env"), ""),
}
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]*@")
_SECRET_SETTING = re.compile(
    r"(?im)^[^=\n]*(?:auth(?!ors?\b)|token|passw|secret|\bkey|_key)[\w\"-]*\s*[=: ].*$"
)
_CERTIFICATE_SETTING = re.compile(r"""(?im)^\s*(?:cafile|cert|cainfo)\s*=\s*["']?(/[^"'\r\n]+)""")
_URL_HOST = re.compile(r"https?://([^/\s\"',|]+)")


class Indexes:
    """Indexes holds the settings as they are when it is made."""

    def __init__(self) -> None:
        self.variables = {
            name: _LOGIN_IN_URL.sub("", os.environ[name])
            for name in os.environ
            if _INDEX_VARIABLE.fullmatch(name) or name in _CERTIFICATE_VARIABLES
        }
        self._texts = _config_files()
        self.stand_ins = {path: os.fsencode(text) for path, text in self._texts.items()}

    @property
    def paths(self) -> list[str]:
        """The certificates, and the folders of packages, that the settings name."""
        paths = [self.variables.get(name, "") for name in (*_CERTIFICATE_VARIABLES, "PIP_FIND_LINKS")]
        for text in self._texts.values():
            paths += _CERTIFICATE_SETTING.findall(text)
        return [os.path.normpath(path) for path in paths if os.path.isabs(path) and os.path.exists(path)]

    @property
    def hosts(self) -> list[Host]:
        """The hosts that the settings name, and HTTPS on public ones, where an index may keep its files."""
        hosts = [Host("*", 443)]
        for text in [*self.variables.values(), *self._texts.values()]:
            for name in _URL_HOST.findall(text):
                with suppress(ValueError):
                    hosts.append(Host.parse(name))
        return hosts


def _config_files() -> dict[str, str]:
    home = home_folder()
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.join(home, ".config")
    sources = {"/etc/pip.conf": "/etc/pip.conf"}
    for name, variable in _FILES.items():
        usual = os.path.join(home, name)
        if name.startswith(".config/"):
            usual = os.path.join(config_home, name.removeprefix(".config/"))
        sources[os.path.join(home, name)] = os.environ.get(variable) or usual
    texts = {}
    for path, source in sources.items():
        if os.path.isfile(source):
            with suppress(OSError):
                texts[path] = _without_logins(Path(source).read_bytes())
    return texts


@lru_cache(maxsize=32)
def _without_logins(data: bytes) -> str:
    return _SECRET_SETTING.sub("", _LOGIN_IN_URL.sub("", os.fsdecode(data)))
