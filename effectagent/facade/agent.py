"""`Agent`: a declaration with its code. Its operations come from the classes that it extends."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any, TypeAlias

from attrs import Attribute, field, frozen
from attrs.validators import deep_mapping, instance_of, optional
from typing_extensions import TypeForm

from effectagent.backends.rules.builtin import followed
from effectagent.domain import AgentSpec, Effort, Inherit, Profile, Rule
from effectagent.domain.agents import CompactionSetters, is_effort, is_number
from effectagent.domain.policy import CompactionSetting, setting, whole
from effectagent.facade.running import D, O, Running
from effectagent.facade.sessions import OnSessions
from effectagent.features.function_tools.external import ask_user
from effectagent.features.function_tools.function import tool
from effectagent.features.subagents import RESERVED, TASK
from effectagent.kernel import Effect, Interpreter, Layer
from effectagent.presets.family import Family
from effectagent.services import Tool, ToolContext
from effectagent.tool_names import BUILTIN

ToolLike: TypeAlias = Tool | Callable[..., Any] | str
Validator: TypeAlias = Callable[[ToolContext[D], Any], object] | Callable[[Any], object]
_is_texts = deep_mapping(instance_of(str), instance_of(str))


def _tools(given: Iterable[ToolLike] | None) -> tuple[Tool | str, ...] | None:
    if given is None:
        return None
    if isinstance(given, str):
        raise TypeError(f"tools takes a list, such as [{given!r}]")
    # It is no built-in that `*` matches, since a run that calls it needs someone to answer.
    given = (ask_user if each == "ask_user" else each for each in given)
    tools = tuple(each if isinstance(each, Tool | str) else tool(each) for each in given)
    for name in tools:
        if isinstance(name, Tool) and name.spec.name in (TASK, "recall"):
            raise ValueError(f"the runtime needs the name {name.spec.name}: give your tool another")
        if isinstance(name, str) and not (name in BUILTIN or "*" in name or "__" in name):
            hint = get_close_matches(name.lower(), BUILTIN, 1) or BUILTIN
            raise ValueError(f"no built-in tool is named {name!r}: try {', '.join(hint)}")
    return tools


def _rules(given: Iterable[Rule]) -> tuple[Rule, ...]:
    rules = tuple(given)
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"a permission is a Rule, such as allow('bash'), not {rule!r:.60}")
    return followed(rules)


def _names(given: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if given is None else (given,) if isinstance(given, str) else tuple(given)


def _agents(
    given: Iterable[Agent[Any, Any] | AgentSpec],
) -> tuple[Agent[Any, Any] | AgentSpec, ...]:
    agents = tuple(given)
    for each in agents:
        if not isinstance(each, Agent | AgentSpec):
            raise TypeError(f"a subagent is an Agent or an AgentSpec, not {each!r:.60}")
        if each.name in RESERVED and getattr(each, "path", None) is None:
            raise ValueError(f"{each.name} is built in, and cannot be overridden")
    return agents


def _handoffs(given: Iterable[Agent[Any, Any] | str]) -> tuple[Agent[Any, Any] | str, ...]:
    agents = tuple(given)
    if isinstance(given, str) or not all(isinstance(each, Agent | str) for each in agents):
        raise TypeError(f"handoffs takes a list of agents or of their names, not {given!r:.60}")
    return agents


def _at_least(least: int) -> Callable[[Any, Attribute[Any], Any], object]:
    return optional(lambda _, attribute, value: whole(attribute.name, value, least))


@frozen(kw_only=True)
class Agent(Running[D, O], OnSessions, CompactionSetters):
    """An agent: a model, a prompt, tools, and the rules that they work under.

    ```python
    from effectagent import Agent
    from effectagent.testing import ScriptedModel, call, doubles


    def weather(city: str) -> str:
        return f"Sunny in {city}."


    agent = Agent("anthropic/claude-sonnet-4-5", tools=[weather])

    # Leave the interpreter out to call the real model.
    interpreter = doubles(ScriptedModel(call("weather", city="Oslo"), "No."))
    answer = agent.ask("Do I need an umbrella in Oslo?").run_sync(interpreter).unwrap()
    assert answer.text == "No."
    ```

    An agent never changes, and its conversations live in the interpreter's store. Methods such as
    `ask`, `resume` and `decide` give an `Operation`, which you can await, run from sync code, or
    use as an effect. The same class declares subagents, which inherit what they leave out.

    Args:
        model: The model, as PROVIDER/NAME.
        name: What events, questions and a parent agent call it.
        description: Tells a parent agent when to use this one.
        prompt: Replaces the default opening of the system prompt. It may be a function, plain or
            async, that takes a `ToolContext`.
        deps: The class of the dependencies that each run is given.
        validate: A function, or several, that takes a `ToolContext` and the answer's value. It
            raises `Retry` to send the answer back, and may be async.
        output: A class or a union that its answers must parse as, also when it is a subagent.
        output_retries: How many times one run may send an invalid answer back.
        hold_text: Show readers none of the model's text until it has passed `validate`.
        tools: Functions, `Tool` values, and names or globs of built-in and MCP tools.
        subagents: Agents that this one may delegate to. It then gets the `task` tool, and the
            built-in subagents too.
        handoffs: Agents that this one may hand the conversation to, for later turns too. A name
            stands for one that is declared above it. Their rules can only narrow this one's.
        permissions: Rules made with `allow`, `ask` and `deny`. The last match wins. A subagent's
            rules can only narrow its parent's.
        skills: The names of the skills that it may load. None allows all of them.
        compaction: A `CompactionConfig`, False for none, or None to inherit.
        max_steps: The most model calls in one run. The default is 500, and 0 is no limit.
        temperature: The sampling temperature. None leaves it to the provider.
        top_p: The share of probability that the model samples from.
        effort: How hard the model thinks: "none", "minimal", "low", "medium", "high", "xhigh" or
            "max". None leaves it to the provider.
        context_window: The model's window in tokens, if what the provider says is missing or wrong.
        concurrency: How many tool calls and subagents one reply may have running at once.
        max_depth: How deep subagents may nest.
        aliases: The models that names such as `sonnet` in agent files stand for.
        role: An `AgentSpec` to act as, usually from a file. It can only narrow `permissions`.
        labels: Notes of your own, as text. They are stored with each run, and tools and layers read
            them as `view.profile.labels`.
    """

    model: str = field(default="", kw_only=False, validator=instance_of(str))
    name: str = "main"
    description: str = ""
    prompt: str | Callable[[ToolContext[D]], str | Awaitable[str] | Effect[str, Any]] = ""
    deps: type[D] | None = None
    validate: Validator[D] | Sequence[Validator[D]] = field(default=(), hash=False)
    output: TypeForm[O] | None = field(default=None, hash=False)
    output_retries: int = field(default=3, validator=_at_least(0))
    hold_text: bool = False
    tools: tuple[Tool | str, ...] | None = field(default=None, converter=_tools)
    subagents: tuple[Agent[Any, Any] | AgentSpec, ...] = field(default=(), converter=_agents)
    handoffs: tuple[Agent[Any, Any] | str, ...] = field(default=(), converter=_handoffs)
    permissions: tuple[Rule, ...] = field(default=(), converter=_rules)
    skills: tuple[str, ...] | None = field(default=None, converter=_names)
    compaction: CompactionSetting = field(default=Inherit(), converter=setting)
    max_steps: int | None = field(default=None, validator=_at_least(0))
    temperature: float | None = field(default=None, validator=is_number)
    top_p: float | None = field(default=None, validator=is_number)
    effort: Effort | None = field(default=None, validator=is_effort)
    context_window: int | None = field(default=None, validator=_at_least(1))
    concurrency: int = field(default=8, validator=_at_least(1))
    max_depth: int = field(default=1, validator=_at_least(0))
    aliases: Mapping[str, str] = field(factory=dict, hash=False, validator=_is_texts)
    role: AgentSpec | None = None
    labels: Mapping[str, str] = field(factory=dict, hash=False, validator=_is_texts)

    @cached_property
    def _family(self) -> Family:
        return Family(self)

    @property
    def layer(self) -> Layer:
        """The layer that provides this agent's tools and subagents. `ask` adds it for you."""
        return self._family.layer

    @property
    def profile(self) -> Effect[Profile]:
        """The settings that its runs have. Its own rules come first, so only they can widen."""
        return self._family.profile

    @cached_property
    def interpreter(self) -> Interpreter:
        """What an operation runs on when given none: `defaults()`, with its sessions in memory."""
        from effectagent.presets.wiring import defaults

        return defaults()
