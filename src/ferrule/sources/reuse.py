"""This module keeps the skills whose settings are unchanged when a config is read again."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ferrule.core.skill import Skill


class SkillCache:
    """A SkillCache remembers the skills that the last load built, and from which arguments."""

    def __init__(self) -> None:
        self._built: list[tuple[object, Skill]] = []
        self._reusable: list[tuple[object, Skill]] = []

    def start_again(self, in_use: list[Skill]) -> None:
        """Begin another load, which may reuse only the skills that are still in use."""
        bases = {skill.base for skill in in_use}
        known = self._reusable + self._built
        self._reusable = [(recipe, skill) for recipe, skill in known if skill.base in bases]
        self._built = []

    def reusing(self, builder: Callable[..., Skill], version: object = None) -> Callable[..., Skill]:
        """Wrap a builder, so that it returns the earlier skill for the same arguments and `version`."""

        @wraps(builder)
        def build(*arguments: Any, **keywords: Any) -> Skill:
            recipe = builder, version, arguments, keywords
            for index, (earlier_recipe, skill) in enumerate(self._reusable):
                if earlier_recipe == recipe:
                    self._built.append(self._reusable.pop(index))
                    return skill
            skill = builder(*arguments, **keywords)
            self._built.append((recipe, skill))
            return skill

        return build
