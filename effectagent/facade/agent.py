"""`Agent`: a declaration with its code. Its operations come from the classes that it extends."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from types import NoneType
from typing import Any, TypeAlias, is_typeddict
from warnings import warn

from attrs import Attribute, evolve, field, frozen
from attrs.validators import deep_mapping, instance_of, optional
from typing_extensions import TypeForm

from effectagent.backends.rules.builtin import check, followed, settled, translated
from effectagent.core.run.permissions import matches
from effectagent.domain import AgentSpec, Effort, Inherit, Profile, Rule
from effectagent.domain.agents import CompactionSetters, is_effort, is_number
from effectagent.domain.policy import CompactionSetting, setting, whole
from effectagent.extras import require
from effectagent.facade.running import D, O, Running, shape_of
from effectagent.facade.sessions import OnSessions
from effectagent.features.agent_code import INJECTING, Code, Functions
from effectagent.features.callbacks import dropping_deltas
from effectagent.features.function_tools.external import ask_user
from effectagent.features.function_tools.function import tool
from effectagent.features.handoffs import handing_off, transfer, transfer_name
from effectagent.features.jobs.services import JOB, STARTERS
from effectagent.features.subagents import RESERVED, TASK
from effectagent.features.tool_search import find_tools
from effectagent.kernel import Effect, Interpreter, Layer, provide, service
from effectagent.presets.basics import FixedCatalog
from effectagent.services import Catalog, Profiles, Tool, ToolContext
from effectagent.tool_names import BUILTIN, builtin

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


def _code_mode(wanted: list[str]) -> Layer:
    from effectagent.features.code.tool import listing_functions

    if "run_code" in wanted:  # With a wildcard alone, a worker still has it for its clients.
        require("code")
    return listing_functions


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
    def layer(self) -> Layer:
        """The layer that provides this agent's tools and subagents. `ask` adds it for you."""
        specs = [self._declare(each) for each in self._family()]
        role = [self.role] if self.role else []
        wanted = ["recall", *(name for spec in specs + role for name in spec.tools or ())]
        wanted += [*self._offered, *("skill" for spec in specs + role if spec.skills)]
        tools = {n: builtin(n) for n in BUILTIN if any(matches(w, n) for w in wanted)}
        own = self._own
        if any(name in tools and name not in own for name in STARTERS):
            tools[JOB] = builtin(JOB)
        tools[find_tools.spec.name] = find_tools
        for member in self._family():
            for name in own.keys() & _named(member.tools) if isinstance(member, Agent) else ():
                if any(isinstance(t, Tool) and t.spec.name == name for t in member.tools or ()):
                    raise ValueError(f"two different tools are named {name}: one is built in")
                tools[f"{member.name}/{name}"] = builtin(name)
            if isinstance(member, Agent) or member.path is None:  # A file's reader checks its own.
                check(member.permissions, own)
        takers = self._takers()
        own = own | {tool.spec.name: tool for tool in map(transfer, takers.values())}
        below = (each for member in self._family() for each in getattr(member, "subagents", ()))
        declared = sorted(
            map(self._declare, below), key=lambda spec: spec.path is not None
        )  # Code beats files.
        coded: dict[str, AgentSpec] = {}
        for spec in declared:
            if spec.path is not None and spec.name in coded:
                warn(f"{spec.path} is not used: code declares {spec.name!r} too", stacklevel=1)
            elif spec.path is None and coded.setdefault(spec.name, spec) != spec:
                raise ValueError(f"two different subagents are named {spec.name!r}")
        validated = {name for name, code in self._functions.subagents.items() if code.validators}
        return Interpreter(
            provide(Catalog).value(FixedCatalog(tools | own, tuple(declared), self.aliases)),
            provide(Functions).value(self._functions),
            *([] if self.deps is None else [INJECTING]),
            *([handing_off(takers, validated)] if takers else []),
            *([_code_mode(wanted)] if "run_code" in tools.keys() - own.keys() else []),
            *([dropping_deltas] if self.hold_text else []),
        )

    @cached_property
    def _functions(self) -> Functions:
        _, *below = (each for each in self._family() if isinstance(each, Agent))
        wanted = {f"the subagent {each.name}": each.deps for each in below}
        wanted |= {f"the tool {name}": getattr(t, "_deps", None) for name, t in self._own.items()}
        for who, kind in wanted.items():
            check_deps(self.deps, kind, who)
        own = _code(self)
        if (self.hold_text and not own.validators) or any(a.hold_text for a in below):
            raise TypeError("hold_text is for the main agent, and needs validate= there")
        subagents = {each.name: _code(each) for each in below}
        for name in self._takers().keys() - {self.name}:  # The run's own checks go on holding.
            validators = (*own.validators, *subagents[name].validators)
            subagents[name] = Code(subagents[name].prompt, validators, own.retries)
        root = evolve(own, prompt=None) if self.role else own  # A role brings its own prompt.
        return Functions(root, subagents, self.deps is not None, (self.role or self).name)

    def _takers(self) -> dict[str, AgentSpec]:
        """The agents that any of the family may hand the conversation to."""
        family = [each for each in self._family() if isinstance(each, Agent)]
        takers = {}
        for wanted in (each for member in family for each in member.handoffs):
            name = wanted if isinstance(wanted, str) else wanted.name
            found = [each for each in family if each.name == name]
            if not found or any(each is not found[0] for each in found):
                raise ValueError(f"a handoff needs exactly one agent that has the name {name!r}")
            takers[name] = evolve(self._declare(found[0]), tools=found[0]._pool)
        return takers

    def _declare(self, member: Agent[Any, Any] | AgentSpec) -> AgentSpec:
        if isinstance(member, AgentSpec):
            return settled(member, self._own)
        spec = evolve(member._spec, permissions=translated(member.permissions, self._own))
        if member.tools is None and (
            member.subagents or member.handoffs
        ):  # What is inherited leaves out `task`.
            return evolve(spec, tools=(*self._inherited, *member._offered))
        return spec

    @cached_property
    def _own(self) -> dict[str, Tool]:
        own: dict[str, Tool] = {}
        for member in self._family():
            mine: dict[str, Tool] = {}
            for each in (each for each in member.tools or () if isinstance(each, Tool)):
                if mine.setdefault(name := each.spec.name, each) != each:
                    raise ValueError(f"two different tools are named {name}")
                if own.setdefault(name, each) != each:
                    if member.name == self.name:
                        raise ValueError(f"give the agent with its own {name} a name of its own")
                    own[f"{member.name}/{name}"] = each
        return own

    def _family(self) -> Iterator[Agent[Any, Any] | AgentSpec]:
        yield self
        for each in (*self.subagents, *(a for a in self.handoffs if isinstance(a, Agent))):
            yield from each._family() if isinstance(each, Agent) else (each,)

    @cached_property
    def _offered(self) -> tuple[str, ...]:
        names = [each if isinstance(each, str) else each.spec.name for each in self.tools or ()]
        names += [transfer_name(a if isinstance(a, str) else a.name) for a in self.handoffs]
        return (*names, *([TASK] if self.subagents else []))

    @property
    def _pool(self) -> tuple[str, ...]:
        return (*self._offered, "mcp__*")

    @property
    def _inherited(self) -> tuple[str, ...]:
        """A subagent has a session of its own, so it cannot hand this one's conversation over."""
        return tuple(name for name in self._pool if not name.startswith(transfer_name("")))

    @cached_property
    def _spec(self) -> AgentSpec:
        return AgentSpec(
            self.name,
            self.description,
            "" if callable(self.prompt) else self.prompt,
            models=(self.model,) if self.model else (),
            tools=None if self.tools is None else self._offered,
            permissions=self.permissions,
            skills=self.skills,
            max_steps=self.max_steps,
            temperature=self.temperature,
            top_p=self.top_p,
            effort=self.effort,
            context_window=self.context_window,
            compaction=self.compaction,
        )

    @cached_property
    def profile(self) -> Effect[Profile]:
        """The settings that its runs have. Its own rules come first, so only they can widen."""
        caller = Profile(
            tools=self._pool,
            pool=self._inherited,
            rules=(translated(self.permissions, self._own),),
            concurrency=self.concurrency,
            max_depth=self.max_depth,
            labels=dict(self.labels),
            hold_text=self.hold_text,
        )
        profiles = service(Profiles)
        own = profiles.resolve(
            evolve(self._spec, tools=self._pool, permissions=()), caller, child=False
        )
        if (role := self.role) is None:
            return own
        if role.refusal:
            raise ValueError(role.refusal)
        return own.bind(
            lambda above: profiles.resolve(settled(role, self._own), above, child=False)
        )

    @cached_property
    def interpreter(self) -> Interpreter:
        """What an operation runs on when given none: `defaults()`, with its sessions in memory."""
        from effectagent.presets.wiring import defaults

        return defaults()


def _named(tools: Iterable[Tool | str] | None) -> set[str]:
    return {each for each in tools or () if isinstance(each, str) and each in BUILTIN}


def _code(agent: Agent[Any, Any]) -> Code:
    prompt, validate, shape = agent.prompt, agent.validate, shape_of(agent.output)
    validators = tuple(validate) if isinstance(validate, Iterable) else (validate,)
    validators = tuple(each for each in validators if each is not None)
    if not all(map(callable, validators)):
        raise TypeError(f"validate takes a function or a list of them, not {validate!r:.60}")
    return Code(
        prompt if callable(prompt) else None,
        validators,
        agent.output_retries,
        shape and shape.schema,
        shape and shape.find,
    )


def check_deps(declared: Any, wanted: Any, who: str) -> None:
    """Type checkers cannot see into a list of tools, so compare the classes here."""
    if wanted in (None, NoneType, Any, object) or not isinstance(wanted, type):
        return
    if declared is None:
        raise TypeError(f"{who} needs dependencies: declare the agent with deps={wanted.__name__}")
    if _is_nominal(wanted) and _is_nominal(declared) and not issubclass(declared, wanted):
        problem = f"{who} needs {wanted.__name__} as its dependencies"
        raise TypeError(f"{problem}, but the agent has deps={declared.__name__}")


def _is_nominal(kind: Any) -> bool:
    """Whether only a subclass can stand in for it."""
    return isinstance(kind, type) and not (is_typeddict(kind) or vars(kind).get("_is_protocol"))
