"""Load a command's sources in a way that lets `serve` and `worker` load them again."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ferrule.assembly import Runtime
from ferrule.cli.options import build_policy, load_sources
from ferrule.mcp.server.reloading import Config, ConfigSource
from ferrule.sources.load import DEFAULT_SOURCES, Loaded
from ferrule.sources.reuse import SkillCache
from ferrule.sources.source import Source

BuildAuth = Callable[[Loaded], Any]


class ReloadableSources:
    """ReloadableSources keep the skills that a load leaves unchanged. With `watch`, they notice edits."""

    def __init__(self, options: Namespace, watch: bool = False) -> None:
        self._options = options
        self._cache = SkillCache()
        self.load: Callable[[], Loaded] = partial(load_sources, options, self._cache)
        self._has_changed = None
        if watch:
            from ferrule.sources.watching import SourceWatcher

            watcher = SourceWatcher()
            self.load = partial(watcher.load, self.load)
            self._has_changed = watcher.has_changed
        parsed = [Source.parse(text, Path()) for text in options.sources or DEFAULT_SOURCES]
        self._names = [
            *sorted(set(map(str, parsed))),
            *options.source_args,
        ]

    def for_runtime(self, runtime: Runtime, build_auth: BuildAuth | None = None) -> ConfigSource:
        """Return the source of the next configs for the runtime that the first load gave."""
        return ConfigSource(partial(self._reload, runtime, build_auth), self._has_changed, self._names)

    def _reload(self, runtime: Runtime, build_auth: BuildAuth | None) -> Config:
        self._cache.start_again(in_use=list(runtime.skills.values()))
        loaded = self.load()
        version = _change_times(loaded.files)
        auth = build_auth(loaded) if build_auth else None
        return Config(loaded.skills, build_policy(self._options, loaded), auth, version)


def _change_times(files: set[Path]) -> dict[Path, int]:
    times = {}
    for file in files:
        with suppress(OSError):  # An `env_file` or a file of pins may be absent.
            times[file] = file.stat().st_mtime_ns
    return times
