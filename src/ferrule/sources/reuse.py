"""Keeping the skills whose settings are unchanged when a config is read again."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ferrule.core.skill import Skill


class SkillCache:
    """A SkillCache remembers what the last loading built, and from which arguments."""

    def __init__(self) -> None:
        self._built: list[tuple[object, Skill]] = []
        self._reusable: list[tuple[object, Skill]] = []

    def start_again(self, in_use: list[Skill]) -> None:
        """Begin another loading, which may reuse only the skills that are still in use."""
        bases = {skill.base for skill in in_use}
        self._reusable = [pair for pair in (*self._reusable, *self._built) if pair[1].base in bases]
        self._built = []

    def reusing(self, builder: Callable[..., Skill]) -> Callable[..., Skill]:
        """Return a builder with the same signature, which gives the earlier skill for the same arguments."""

        @wraps(builder)
        def build(*arguments: Any, **keywords: Any) -> Skill:
            recipe = builder, arguments, keywords
            for index, (earlier, _) in enumerate(self._reusable):
                if earlier == recipe:
                    self._built.append(self._reusable.pop(index))
                    break
            else:
                self._built.append((recipe, builder(*arguments, **keywords)))
            return self._built[-1][1]

        return build
