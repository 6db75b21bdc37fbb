"""What a check answers."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

Effect = Literal["allow", "ask", "deny"]
Mode = Literal["default", "accept_edits", "plan", "bypass"]


class Verdict(Struct, frozen=True):
    effect: Effect
    reason: str = ""
    step: Literal["tool", "rule", "mode", "taint", "grant"] = "tool"
    """Which step of the policy decided."""
    rule: str = ""
    risks: frozenset[str] = frozenset()
    """What this call can do that others of its tool cannot, such as `network`. A grant covers no more."""
    every_time: bool = False
    """A person must approve this very call. No mode, rule or grant stands in for them."""
    uncovered: tuple[str, ...] = ()
    """The parts of the call, such as the commands of a line, that its tool's allow rules leave out."""


def allow(*, risks: Iterable[str] = ()) -> Verdict:
    """Let the call run, unless the policy objects. `ask` describes `risks`."""
    return Verdict("allow", risks=frozenset(risks))


def ask(reason: str, *, risks: Iterable[str] = (), every_time: bool = False) -> Verdict:
    """Put the call to a person, unless an allow rule, the mode or a grant covers it.

    Args:
        risks: Words for what this call can do and others of its tool cannot, such as `network`. A grant
            covers a later call only if the approved one had all of that call's risks.
        every_time: Ask whatever the mode, the rules and the grants, and offer only `once`.
    """
    return Verdict("ask", reason, risks=frozenset(risks), every_time=every_time)


def deny(reason: str) -> Verdict:
    """Refuse the call, in every mode."""
    return Verdict("deny", reason)


class Caller(Struct, frozen=True, dict=True):
    """Who is calling, as authentication established it.

    A person's claims change with each token, so compare `id` to tell whether two calls are theirs.
    """

    id: str = "local"
    scopes: frozenset[str] = frozenset()
    claims: Mapping[str, Any] = {}
    """What the caller's token says about them, as JSON data."""

    def __hash__(self) -> int:
        return hash((self.id, self.scopes))

    @cached_property
    def identities(self) -> frozenset[tuple[str, str]]:
        """All that a rule can name this caller by, each with its prefix. The id has none."""
        identities = [("", self.id)]
        identities += [("scope", scope) for scope in self.scopes]
        identities += [("role", role) for role in self.roles]
        identities += [("group", group) for group in self.groups]
        if self.email:
            identities.append(("email", self.email))
        return frozenset(identities)

    @property
    def roles(self) -> list[str]:
        """The `roles` or `role` claim, and the realm's roles in a token from Keycloak."""
        roles = _texts(self.claims.get("roles")) + _texts(self.claims.get("role"))
        realm = self.claims.get("realm_access")
        if isinstance(realm, Mapping):
            roles += _texts(realm.get("roles"))
        return roles

    @property
    def groups(self) -> list[str]:
        """The `groups` claim, which Cognito calls `cognito:groups`."""
        return _texts(self.claims.get("groups")) + _texts(self.claims.get("cognito:groups"))

    @property
    def email(self) -> str | None:
        """The `email` claim, if the issuer has verified it. Anyone can type another's address."""
        email = self.claims.get("email")
        is_verified = self.claims.get("email_verified") in (True, "true")
        return email if is_verified and isinstance(email, str) else None

    @property
    def name(self) -> str:
        """A name for people to read. The caller may have chosen it, so no rule looks at it."""
        for claim in ("preferred_username", "login", "email", "name"):
            if names := _texts(self.claims.get(claim)):
                return names[0]
        return self.id


def _texts(claim: object) -> list[str]:
    """Return the strings of a claim, which is either one string or a list of them."""
    values = claim if isinstance(claim, list | tuple | set | frozenset) else [claim]
    return [value for value in values if isinstance(value, str) and value]
