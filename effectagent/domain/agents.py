"""Agents as data: as someone declared them, and as a session runs them."""

from collections.abc import Mapping
from typing import Any, Generic, Literal, Self, cast, get_args

from attrs import evolve, field, frozen
from attrs.validators import in_, instance_of, min_len, optional
from typing_extensions import TypeVar

from effectagent.domain.messages import Citation, Effort, ToolSpec, Usage, clean
from effectagent.domain.permissions import Access, Rule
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
is_effort = optional(in_(get_args(Effort)))


class CompactionSetters:
    """One field holds the setting, so the last setter wins and clears the others."""

    __slots__ = ()

    def with_compaction(self, config: CompactionConfig | None = None) -> Self:
        """A copy that compacts by `config`, or by the default settings if none is given."""
        return self._setting(Custom(config or CompactionConfig()))

    def without_compaction(self) -> Self:
        """A copy that never compacts or prunes."""
        return self._setting(Disabled())

    def inheriting_compaction(self) -> Self:
        """A copy that compacts as its parent does."""
        return self._setting(Inherit())

    def _setting(self, value: CompactionSetting) -> Self:
        return cast("Self", evolve(cast("Any", self), compaction=value))


@frozen
class AgentSpec(CompactionSetters):
    """An agent as plain data, with no code. `load_agents` makes one from each agent file.

    Pass it to `Agent` among the `subagents`, or as the `role`. It inherits what it leaves out.

    Attributes:
        name: What the model and the command line call it.
        description: Tells a parent agent when to use it.
        prompt: The opening of its system prompt.
        mode: Whether it may be the main agent, a subagent, or both.
        models: Names of models. The first that resolves is used.
        tools: Names or globs of the tools that it is offered. None inherits them.
        disallowed_tools: Names or globs of tools that it is never offered.
        permissions: Rules that narrow its parent's.
        skills: The skills that it may load. None inherits them.
        max_steps: The most model calls in one run.
        temperature: The sampling temperature.
        top_p: The share of probability that the model samples from.
        effort: How hard the model thinks.
        context_window: The model's window in tokens, in place of what the provider says.
        hidden: It can be called by name, but the model is not told of it.
        compaction: How its context is kept small.
        url: The address of an A2A server, if the agent is a remote one.
        headers: HTTP headers to send to that server.
        path: The file that it was read from.
        trusted: Whether it may read environment variables.
        refusal: Why it may not be used, if its file has a guard that cannot be obeyed.
    """

    name: str = field(converter=clean, validator=min_len(1))
    description: str = field(default="", converter=clean)
    prompt: str = field(default="", converter=clean)
    mode: Literal["primary", "subagent", "all"] = field(
        default="all", kw_only=True, validator=in_(("primary", "subagent", "all"))
    )
    models: tuple[str, ...] = field(default=(), kw_only=True)
    tools: tuple[str, ...] | None = field(default=None, kw_only=True)
    disallowed_tools: tuple[str, ...] = field(default=(), kw_only=True)
    permissions: tuple[Rule, ...] = field(default=(), kw_only=True)
    skills: tuple[str, ...] | None = field(default=None, kw_only=True)
    max_steps: int | None = field(default=None, kw_only=True)
    temperature: float | None = field(default=None, kw_only=True, validator=is_number)
    top_p: float | None = field(default=None, kw_only=True, validator=is_number)
    effort: Effort | None = field(default=None, kw_only=True, validator=is_effort)
    context_window: int | None = field(default=None, kw_only=True)
    hidden: bool = field(default=False, kw_only=True)
    compaction: CompactionSetting = field(default=Inherit(), kw_only=True, converter=setting)
    url: str | None = field(default=None, kw_only=True)
    headers: Mapping[str, str] = field(factory=dict, kw_only=True, repr=False, hash=False)
    path: str | None = field(default=None, kw_only=True, eq=False)
    trusted: bool = field(default=True, kw_only=True, eq=False)
    refusal: str = field(default="", kw_only=True, eq=False)


@frozen
class Check:
    """What a reply must pass before it is the run's answer.

    That is the JSON `schema` of the run's `output`, and the agent's validators if it is
    `validated`. `retries` is how many times a reply may be sent back.
    """

    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    validated: bool = False
    retries: int = 3


@frozen
class External:
    """An external tool that one run was given: its `spec`, and the JSON Schema of its `result`.

    It has no code, so the log holds all of it.
    """

    spec: ToolSpec
    result: Mapping[str, Any] = field(factory=dict, hash=False)


@frozen(kw_only=True)
class Profile:
    """The settings that a session runs with, once all that it inherits is filled in.

    The runtime makes one from the `Agent` or `AgentSpec` when a run starts. It is stored in the
    log, so any process can take the next step. You read it as `view.profile`.

    Attributes:
        name: The agent's name.
        prompt: The opening of the system prompt. If it is empty, the default is used.
        model: The model, as PROVIDER/NAME.
        context_window: The window in tokens, if one was declared.
        tools: Globs of the tools that it is offered.
        disallowed_tools: Globs of the tools that it is never offered.
        pool: Globs of the tools that a subagent gets if it names none.
        rules: Sets of permission rules. The first is the caller's, and each later one narrows it.
        skills: The skills that it may load. None means all of them.
        compaction: The compaction settings in force.
        max_steps: The most model calls in one run. 0 is no limit.
        temperature: The sampling temperature. None leaves it to the provider.
        top_p: The share of probability that the model samples from.
        effort: How hard the model thinks.
        concurrency: How many calls of one reply may run at once.
        depth: 0 for the main agent, 1 for its subagents, and so on.
        max_depth: How deep subagents may nest.
        remote: Whether the agent runs on another server.
        labels: Your own notes, from `Agent(labels=...)`.
        program: The `Programs` service takes its steps, and no model does.
        reviewed: A reply is only a draft until the `Review` service has no objection to it.
        hold_text: Events and the history show no text but that of an answer that has passed.
        model_chosen: The model was given for this run, and so holds when it is resumed.
    """

    name: str = "main"
    prompt: str = ""
    model: str = ""
    context_window: int | None = None
    tools: tuple[str, ...] = ()
    disallowed_tools: tuple[str, ...] = ()
    pool: tuple[str, ...] = ()
    rules: tuple[tuple[Rule, ...], ...] = ((),)
    skills: tuple[str, ...] | None = None
    compaction: Policy = DEFAULT_POLICY
    max_steps: int = 500
    temperature: float | None = None
    top_p: float | None = None
    effort: Effort | None = None
    concurrency: int = 8
    depth: int = 0
    max_depth: int = 1
    remote: bool = False
    labels: Mapping[str, str] = field(factory=dict, hash=False)
    reviewed: bool = False
    program: bool = False
    hold_text: bool = False
    model_chosen: bool = False
    check: Check | None = None
    external: tuple[External, ...] = ()


@frozen
class Answer(Generic[T]):
    """What a finished run gives.

    Attributes:
        session: The id of the session. Pass it to `ask` to continue the conversation.
        text: The model's last reply.
        value: The parsed answer if you asked for an `output`, and otherwise the text again.
        steps: How many replies the model gave in this run.
        compactions: How many times this run replaced old messages with a summary.
        usage: The tokens and cost of this run, with those of its subagents.
        citations: The sources of `text`, if a provider's own tool, such as web search, gave any.
    """

    session: str
    text: str
    value: T
    steps: int
    compactions: int
    usage: Usage
    citations: tuple[Citation, ...] = ()


@frozen
class Continue:
    """What `Loop.step` gives when there is more to do."""


@frozen
class Done:
    """What `Loop.step` gives when the run has finished with its `answer`."""

    answer: Answer


@frozen
class Environment:
    """The `folder` where the agent works, whether `git` tracks it, and the `platform`'s name."""

    folder: str
    git: bool
    platform: str


@frozen
class Instructions:
    """Standing orders for the model, such as the contents of an `AGENTS.md` file.

    Attributes:
        origin: The path of the file, or the name of the MCP server, that they come from.
        text: The orders themselves.
        tools: The tools of that server.
        needs: What the permission rules must allow for an agent to be given them.
    """

    origin: str
    text: str
    tools: tuple[str, ...] = ()
    needs: tuple[Access, ...] = ()


@frozen
class Skill:
    """Instructions in the file at `path`, which the model loads by `name` when it needs them.

    The `description` tells it when that is.
    """

    name: str
    description: str
    path: str
