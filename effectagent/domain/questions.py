"""What a run asks of a person, and what the person answers."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import Any, TypeAlias

import msgspec
from attrs import evolve, field, frozen
from attrs.validators import instance_of, optional

from effectagent.domain.messages import ToolCall, clean
from effectagent.domain.permissions import Access, Decision, Rule


def as_json(value: Any) -> Any:
    """The value as the log will give it back, so that equal answers stay equal."""
    if b"null" in (text := msgspec.json.encode(value, enc_hook=_dumped)):  # It may be a NaN.
        json.dumps(msgspec.to_builtins(value, enc_hook=_dumped, str_keys=True), allow_nan=False)
    return msgspec.json.decode(text)


def _dumped(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    name = type(value).__name__
    if hasattr(value, "model_dump"):
        fields = type(value).model_fields  # By name, a field would be read as one with that alias.
        clash = any(each.alias in fields.keys() - {key} for key, each in fields.items())
        data = value.model_dump(mode="json", round_trip=True, by_alias=clash or None)
        # pydantic writes a secret as stars, unless the model has a serializer that reveals it.
        if "**********" not in str(data) or "'**********')" not in repr(value.model_dump()):
            return data
    elif not hasattr(value, "get_secret_value"):
        raise TypeError(f"the log holds JSON, and {name} has no JSON form")
    raise TypeError(f"the log cannot keep the secret in {name}: pass it in `deps` instead")


def _arguments(given: Mapping[str, Any] | None) -> Any:
    return None if given is None else as_json(given)


def _rules(given: str | Iterable[str]) -> tuple[str, ...]:
    rules = (given,) if isinstance(given, str) else tuple(given)
    for rule in rules:
        Rule.parse(rule, "allow")
    return rules


@frozen
class Approve:
    """An answer that lets the call run. Pass it to `Agent.decide`.

    ```py
    await agent.decide(question, Approve())
    await agent.decide(other, Approve(arguments={"order": "A7", "amount": 5}))
    ```

    Attributes:
        arguments: Run the call with these in place of all of the model's arguments. The permission
            rules judge them again.
        allow: Rules such as "bash:pytest *". What they match needs no more approval in this
            session. They never lift a `deny`.
    """

    arguments: Mapping[str, Any] | None = field(
        default=None, converter=_arguments, validator=optional(instance_of(dict)), hash=False
    )
    allow: tuple[str, ...] = field(default=(), converter=_rules, kw_only=True)


@frozen
class Refuse:
    """An answer that stops the call from running. The model is told the `reason`, and goes on."""

    reason: str = field(default="", converter=clean)


@frozen
class Supply:
    """An answer that gives what a question asks for, such as the result of an external tool.

    The `value` must have a JSON form that fits the question's `schema`.
    """

    value: Any = field(converter=as_json, hash=False)


Ruling: TypeAlias = Decision | Approve | Refuse | Supply
"""Any answer to a `Question`. "once" is short for `Approve()`, and "no" for `Refuse()`."""


@frozen
class Question:
    """A tool call that waits for a person.

    Without a `schema` it asks for approval, and you answer with `Approve` or `Refuse`. With one it
    asks for a value, and you answer with `Supply` or `Refuse`. `str(question)` says what would run.

    Attributes:
        session: The session that asks. It may be a subagent's.
        key: The call's place in that session.
        agent: The name of the agent that made the call.
        call: The tool's name and its arguments.
        accesses: The things that need approval.
        message: What a tool wants to know, if it asks for a value.
        schema: The JSON Schema that the value must fit.
        approvable: It has a schema, but `Approve` answers it too.
    """

    session: str
    key: str
    agent: str
    call: ToolCall
    accesses: tuple[Access, ...]
    message: str = field(default="", converter=clean)
    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    number: int = 0  # How many questions the call has asked before.
    approvable: bool = False

    @property
    def id(self) -> str:
        """An id that is unique in the store, for a form. `Agent.decide` takes it.

        It depends on what is asked. So a stale form cannot approve another call, even in a new
        session that has the id of a deleted one.
        """
        asked = json.dumps([self.call.id, self.call.name, self.call.arguments, self.message])
        digest = blake2b(asked.encode(), digest_size=8).hexdigest()
        return f"{self.session}:{self.key}:{self.number}:{digest}"

    @property
    def arguments(self) -> dict[str, Any]:
        """The call's arguments, parsed from their JSON."""
        return dict(json.loads(self.call.arguments))

    @property
    def always(self) -> str:
        """What the answer "always" would allow for the rest of the session, in words."""
        said = (
            f"exactly `{whole}`"
            if access.part_of
            else f"`{access}`, whatever the other arguments are"
            if access.target
            else f"{access.tool} with exactly these arguments"
            for whole, access in wholes(self.accesses, self.call).items()
        )
        return "; ".join(dict.fromkeys(said))

    def __str__(self) -> str:
        if self.schema is not None:
            return self.message or str(exactly(Access(self.call.name), self.call))
        shown = wholes(self.accesses, self.call) if self.arguments else self.accesses
        return "; ".join(dict.fromkeys(map(str, shown)))


def wholes(accesses: Iterable[Access], call: ToolCall) -> dict[Access, Access]:
    """What a person is shown and "always" covers, each with an access that it stands for."""
    found = {}
    for each in accesses:
        whole = _whole(call, each.part_of) if each.part_of else each
        found[exactly(each, call) if whole.target in ("", each.target) else whole] = each
    return found


@lru_cache(maxsize=8)  # A long line has thousands of parts.
def _whole(call: ToolCall, argument: str) -> Access:
    return Access(call.name, json.loads(call.arguments).get(argument, ""), "ask")


def exactly(access: Access, call: ToolCall) -> Access:
    """A tool that does not say what it acts on is taken to act on its arguments."""
    if access.target:
        return access
    arguments = json.dumps(json.loads(call.arguments), ensure_ascii=False, sort_keys=True)
    return evolve(access, target=arguments)
