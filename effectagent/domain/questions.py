"""What a run asks of a person, and what the person answers."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from attrs import evolve, field, frozen
from attrs.validators import instance_of, optional

from effectagent.domain.messages import ToolCall, clean
from effectagent.domain.permissions import Access, Decision, Rule


def _as_json(value: Any) -> Any:
    """The value as the log will give it back, so that equal answers stay equal."""
    import msgspec

    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_dumped))


def _dumped(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"an answer is stored as JSON, and {type(value).__name__} has no JSON form")


def _arguments(given: Mapping[str, Any] | None) -> Any:
    return None if given is None else _as_json(given)


def _rules(given: str | Iterable[str]) -> tuple[str, ...]:
    rules = (given,) if isinstance(given, str) else tuple(given)
    for rule in rules:
        Rule.parse(rule, "allow")
    return rules


@frozen
class Approve:
    """Let the call run.

    Args:
        arguments: Run it with these in place of all of the model's. The rules judge them again.
        allow: Rules such as "bash:pytest *". What they match needs no more approval in this
            session. They never lift a `deny`.
    """

    arguments: Mapping[str, Any] | None = field(
        default=None, converter=_arguments, validator=optional(instance_of(dict)), hash=False
    )
    allow: tuple[str, ...] = field(default=(), converter=_rules, kw_only=True)


@frozen
class Refuse:
    """Say no. The model is told the reason."""

    reason: str = field(default="", converter=clean)


@frozen
class Supply:
    """Give the value that a question asks for, such as the result of an external tool."""

    value: Any = field(converter=_as_json, hash=False)


Ruling: TypeAlias = Decision | Approve | Refuse | Supply
"""An answer to a `Question`. "once" is short for `Approve()`, and "no" for `Refuse()`."""


@frozen
class Question:
    """A call that waits for a person: for approval or, if there is a `schema`, for a value."""

    session: str
    key: str  # The call's place in its session.
    agent: str
    call: ToolCall
    accesses: tuple[Access, ...]  # What needs approval.
    message: str = field(default="", converter=clean)  # What a tool wants to know.
    schema: Mapping[str, Any] | None = field(default=None, hash=False)  # JSON Schema
    number: int = 0  # How many questions the call has asked before.

    @property
    def id(self) -> str:
        """Names the question among all those in a store, for a form or a URL to carry."""
        return f"{self.session}:{self.key}:{self.number}"

    @property
    def arguments(self) -> dict[str, Any]:
        """The call's arguments."""
        return dict(json.loads(self.call.arguments))

    @property
    def always(self) -> str:
        """What the answer "always" would allow for the rest of the session, in words."""
        return "; ".join(
            dict.fromkeys(
                f"`{access}`, whatever the other arguments are"
                if access.target
                else f"{access.tool} with exactly these arguments"
                for access in self.accesses
            )
        )

    def __str__(self) -> str:
        if self.schema is not None:
            return self.message or str(exactly(Access(self.call.name), self.call))
        shown = (exactly(each, self.call) if self.arguments else each for each in self.accesses)
        return "; ".join(dict.fromkeys(map(str, shown)))


def exactly(access: Access, call: ToolCall) -> Access:
    """A tool that does not say what it acts on is taken to act on its arguments."""
    if access.target:
        return access
    arguments = json.dumps(json.loads(call.arguments), ensure_ascii=False, sort_keys=True)
    return evolve(access, target=arguments)
