"""Agents as data: as someone declared them, and as a session runs them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, Literal, Self, cast

from attrs import evolve, field, frozen
from attrs.validators import in_, instance_of, min_len, optional
from typing_extensions import TypeVar

from effectagent.domain.messages import ToolSpec, Usage, clean
from effectagent.domain.permissions import Rule
from effectagent.domain.policy import (
    CompactionConfig,
    CompactionSetting,
    Custom,
    Disabled,
    Inherit,
    Policy,
    setting,
)

T = TypeVar("T", covariant=True, default=str)
DEFAULT_POLICY = Policy(CompactionConfig(), "defaults")
is_number = optional(instance_of((int, float)))


class CompactionSetters:
    """One field holds the setting, so the last setter wins and clears the others."""

    __slots__ = ()

    def with_compaction(self, config: CompactionConfig | None = None) -> Self:
        return self._setting(Custom(config or CompactionConfig()))

    def without_compaction(self) -> Self:
        return self._setting(Disabled())

    def inheriting_compaction(self) -> Self:
        return self._setting(Inherit())

    def _setting(self, value: CompactionSetting) -> Self:
        return cast("Self", evolve(cast("Any", self), compaction=value))


@frozen
class AgentSpec(CompactionSetters):
    """A declaration, from code, a file or the built-ins. What it leaves out, it inherits."""

    name: str = field(converter=clean, validator=min_len(1))
    description: str = field(default="", converter=clean)
    prompt: str = field(default="", converter=clean)
    mode: Literal["primary", "subagent", "all"] = field(
        default="all", kw_only=True, validator=in_(("primary", "subagent", "all"))
    )
    models: tuple[str, ...] = field(default=(), kw_only=True)  # The first that resolves is used.
    tools: tuple[str, ...] | None = field(default=None, kw_only=True)  # Names or globs.
    disallowed_tools: tuple[str, ...] = field(default=(), kw_only=True)
    permissions: tuple[Rule, ...] = field(default=(), kw_only=True)
    skills: tuple[str, ...] | None = field(default=None, kw_only=True)
    max_steps: int | None = field(default=None, kw_only=True)
    temperature: float | None = field(default=None, kw_only=True, validator=is_number)
    top_p: float | None = field(default=None, kw_only=True, validator=is_number)
    context_window: int | None = field(default=None, kw_only=True)
    hidden: bool = field(default=False, kw_only=True)  # Callable by name, but not advertised.
    compaction: CompactionSetting = field(default=Inherit(), kw_only=True, converter=setting)
    url: str | None = field(default=None, kw_only=True)
    headers: Mapping[str, str] = field(factory=dict, kw_only=True, repr=False, hash=False)
    path: str | None = field(default=None, kw_only=True, eq=False)
    trusted: bool = field(default=True, kw_only=True, eq=False)  # May read the environment.


@frozen
class Check:
    """What a reply must pass before it is the run's answer."""

    schema: Mapping[str, Any] | None = field(default=None, hash=False)  # Of the run's `output`.
    validated: bool = False  # The agent has validators.
    retries: int = 3


@frozen
class External:
    """An external tool that one run was given. It has no code, so the log holds all of it."""

    spec: ToolSpec
    result: Mapping[str, Any] = field(factory=dict, hash=False)  # JSON Schema


@frozen(kw_only=True)
class Profile:
    """A declaration resolved against its parent. The log holds it, so any process can step."""

    name: str = "main"
    prompt: str = ""
    model: str = ""
    context_window: int | None = None
    tools: tuple[str, ...] = ()  # Globs of the tools that it is offered.
    disallowed_tools: tuple[str, ...] = ()
    pool: tuple[str, ...] = ()  # What a descendant that names no tools is offered.
    rules: tuple[tuple[Rule, ...], ...] = ((),)  # The caller's, then each narrowing.
    skills: tuple[str, ...] | None = None
    compaction: Policy = DEFAULT_POLICY
    max_steps: int = 500
    temperature: float | None = None
    top_p: float | None = None
    concurrency: int = 8
    depth: int = 0
    max_depth: int = 1
    remote: bool = False
    labels: Mapping[str, str] = field(factory=dict, hash=False)  # The caller's own notes.
    check: Check | None = None
    external: tuple[External, ...] = ()


@frozen
class Answer(Generic[T]):
    """A finished run. The counts cover this run, and `usage` its subagents too."""

    session: str
    text: str
    value: T  # The text, or the structured output that was asked for.
    steps: int
    compactions: int
    usage: Usage


@frozen
class Continue:
    """There is more to do."""


@frozen
class Done:
    answer: Answer
