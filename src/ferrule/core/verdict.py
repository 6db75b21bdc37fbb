"""This module defines the verdict of a permission check, and the caller that it is made for."""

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
    """This names the step of the policy that decided."""
    rule: str = ""
    risks: frozenset[str] = frozenset()
    """These name what this call can do beyond other calls of its tool, such as `network`.

    A grant covers only the risks of the call that was approved.
    """
    every_time: bool = False
    """If this is true, a person must approve this exact call. No mode, rule or grant can replace that."""
    uncovered: tuple[str, ...] = ()
    """These are the parts of the call, such as the commands of a line, that no allow rule covers."""


def allow(*, risks: Iterable[str] = ()) -> Verdict:
    """Let the call run, unless the policy objects. See `ask` for the meaning of `risks`."""
    return Verdict("allow", risks=frozenset(risks))


def ask(reason: str, *, risks: Iterable[str] = (), every_time: bool = False) -> Verdict:
    """Ask a person to approve the call, unless an allow rule, the mode or a grant covers it.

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
    """A Caller is the identity that authentication established for a call.

    A person's claims change with each token, so compare `id` to tell whether two callers are the same.
    """

    id: str = "local"
    scopes: frozenset[str] = frozenset()
    claims: Mapping[str, Any] = {}
    """These are the claims in the caller's token, as JSON data."""

    def __post_init__(self) -> None:
        if isinstance(self.scopes, str):
            raise TypeError(f"scopes is a set of strings. Write scopes=frozenset({self.scopes.split()}).")

    def __hash__(self) -> int:
        return hash((self.id, self.scopes))

    @cached_property
    def identities(self) -> frozenset[tuple[str, str]]:
        """Return each (prefix, name) pair by which a rule can name this caller. The id's prefix is empty."""
        identities = [("", self.id)]
        identities += [("scope", scope) for scope in self.scopes]
        identities += [("role", role) for role in self.roles]
        identities += [("group", group) for group in self.groups]
        if self.email:
            identities.append(("email", self.email))
        return frozenset(identities)

    @property
    def roles(self) -> list[str]:
        """Return the `roles` and `role` claims, and the realm roles in a token from Keycloak."""
        roles = _texts(self.claims.get("roles")) + _texts(self.claims.get("role"))
        realm = self.claims.get("realm_access")
        if isinstance(realm, Mapping):
            roles += _texts(realm.get("roles"))
        return roles

    @property
    def groups(self) -> list[str]:
        """Return the `groups` claim, which Cognito calls `cognito:groups`."""
        return _texts(self.claims.get("groups")) + _texts(self.claims.get("cognito:groups"))

    @property
    def email(self) -> str | None:
        """Return the `email` claim only if the issuer verified it, since anyone can enter any address."""
        email = self.claims.get("email")
        is_verified = self.claims.get("email_verified") in (True, "true")
        return email if is_verified and isinstance(email, str) else None

    @property
    def name(self) -> str:
        """Return a display name. The caller may have chosen it, so no rule uses it."""
        for claim in ("preferred_username", "login", "email", "name"):
            if names := _texts(self.claims.get(claim)):
                return names[0]
        return self.id


def _texts(claim: object) -> list[str]:
    """Return the strings of a claim, which is either one string or a list of them."""
    values = claim if isinstance(claim, list | tuple | set | frozenset) else [claim]
    return [value for value in values if isinstance(value, str) and value]
