"""The wiring of one `Agent`: the layers and the profile that its declaration stands for."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from types import NoneType, SimpleNamespace
from typing import TYPE_CHECKING, Any, is_typeddict
from warnings import warn

from attrs import evolve

from effectagent import kernel
from effectagent.backends.rules.builtin import check, settled, translated
from effectagent.core.run.permissions import matches
from effectagent.domain import AgentSpec, Profile, RunError
from effectagent.domain.agents import External
from effectagent.extras import require
from effectagent.features.agent_code import INJECTING, Code, Functions, depending_on
from effectagent.features.asking import shaped
from effectagent.features.callbacks import dropping_deltas
from effectagent.features.function_tools.external import ExternalTool
from effectagent.features.handoffs import handing_off, transfer, transfer_name
from effectagent.features.jobs.services import JOB, STARTERS
from effectagent.features.nesting import under_caller
from effectagent.features.subagents import TASK
from effectagent.features.tool_search import find_tools
from effectagent.kernel import Do, Effect, Interpreter, Layer, effect, locally, provide, service
from effectagent.services import Catalog, Profiles, Sessions, Tool
from effectagent.tool_names import BUILTIN, builtin

if TYPE_CHECKING:
    from effectagent import Agent

_SERVED = "mcp__*"
_SAME = ("skills", "max_steps", "temperature", "top_p", "effort", "context_window", "compaction")


class Family:
    """An agent, with all those that it may delegate to or hand the conversation to."""

    def __init__(self, head: Agent[Any, Any]) -> None:
        self.head, self.members = head, list(_members(head))
        self._agents = [each for each in self.members if not isinstance(each, AgentSpec)]

    @cached_property
    def layer(self) -> Layer:
        head, takers = self.head, self._takers
        specs = [*map(self._declare, self.members), *filter(None, [head.role])]
        wanted = ["recall", *(name for spec in specs for name in spec.tools or ())]
        wanted += [*_offered(head), *("skill" for spec in specs if spec.skills)]
        tools = self._builtins(wanted) | self.own
        tools |= {tool.spec.name: tool for tool in map(transfer, takers.values())}
        validated = {name for name, code in self.functions.subagents.items() if code.validators}
        has_code = "run_code" in tools and "run_code" not in self.own
        below, named = self._subagents(), head.aliases
        catalog = SimpleNamespace(tools=lambda: tools, agents=lambda: below, aliases=lambda: named)
        return Interpreter(
            provide(Catalog).value(catalog),
            provide(Functions).value(self.functions),
            *([] if head.deps is None else [INJECTING]),
            *([handing_off(takers, validated)] if takers else []),
            *([_code_mode(wanted)] if has_code else []),
            *([dropping_deltas] if head.hold_text else []),
        )

    def _builtins(self, wanted: Sequence[str]) -> dict[str, Tool]:
        free = (name for name in BUILTIN if name not in self.own)
        tools = {n: builtin(n) for n in free if any(matches(w, n) for w in wanted)}
        if any(name in tools for name in STARTERS):
            tools[JOB] = builtin(JOB)
        tools[find_tools.spec.name] = find_tools
        for member in self.members:
            if not isinstance(member, AgentSpec) or member.path is None:  # A file's is checked.
                check([r for r in member.permissions if r.tool not in self._below], self.own)
        for agent in self._agents:
            named = {each for each in agent.tools or () if isinstance(each, str)}
            for name in named.intersection(self.own, BUILTIN):
                if any(each.spec.name == name for each in _made(agent)):
                    raise ValueError(f"two different tools are named {name}: one is built in")
                tools[f"{agent.name}/{name}"] = builtin(name)
        return tools

    def _subagents(self) -> tuple[AgentSpec, ...]:
        below = (self._declare(each) for agent in self._agents for each in agent.subagents)
        declared = sorted(below, key=lambda spec: spec.path is not None)  # Code beats files.
        coded: dict[str, AgentSpec] = {}
        for spec in declared:
            if spec.path is not None and spec.name in coded:
                warn(f"{spec.path} is not used: code declares {spec.name!r} too", stacklevel=1)
            elif spec.path is None and coded.setdefault(spec.name, spec) != spec:
                raise ValueError(f"two different subagents are named {spec.name!r}")
        return tuple(declared)

    @cached_property
    def functions(self) -> Functions:
        head, *below = self._agents
        wanted = {f"the subagent {each.name}": each.deps for each in below}
        wanted |= {f"the tool {name}": getattr(t, "_deps", None) for name, t in self.own.items()}
        for who, kind in wanted.items():
            _check_deps(head.deps, kind, who)
        own = _code(head)
        if (head.hold_text and not own.validators) or any(a.hold_text for a in below):
            raise TypeError("hold_text is for the main agent, and needs validate= there")
        subagents = {each.name: _code(each) for each in below}
        for name in self._takers.keys() - {head.name}:  # The run's own checks go on holding.
            validators = (*own.validators, *subagents[name].validators)
            subagents[name] = Code(subagents[name].prompt, validators, own.retries)
        root = evolve(own, prompt=None) if head.role else own  # A role brings its own prompt.
        return Functions(root, subagents, head.deps is not None, (head.role or head).name)

    @cached_property
    def _takers(self) -> dict[str, AgentSpec]:
        """The agents that any of the family may hand the conversation to."""
        takers = {}
        for name in (name for agent in self._agents for name in _handoffs(agent)):
            found = [each for each in self._agents if each.name == name]
            if not found or any(each is not found[0] for each in found):
                raise ValueError(f"a handoff needs exactly one agent that has the name {name!r}")
            takers[name] = evolve(self._declare(found[0]), tools=(*_offered(found[0]), _SERVED))
        return takers

    def _declare(self, member: Agent[Any, Any] | AgentSpec) -> AgentSpec:
        if isinstance(member, AgentSpec):
            return settled(member, self.own)
        tools = None if member.tools is None else _offered(member)
        if tools is None and _offered(member):  # What is inherited leaves out `task`.
            tools = (*self._inherited, *_offered(member))
        return AgentSpec(
            member.name,
            member.description,
            "" if callable(member.prompt) else member.prompt,
            models=(member.model,) if member.model else (),
            tools=tools,
            permissions=translated(member.permissions, self.own),
            **{name: getattr(member, name) for name in _SAME},
        )

    @cached_property
    def _below(self) -> set[str]:
        """Rules also hold for the agents that a tool may run: those that its function can see."""
        spaces: dict[int, Iterable[Any]] = {}
        for function in (inspect.unwrap(t.function) for t in self.own.values() if t.function):
            spaces[id(function)] = gc.get_referents(*getattr(function, "__closure__", None) or ())
            owned = getattr(getattr(function, "__self__", function), "__dict__", {})
            spaces |= {id(s): s.values() for s in (owned, getattr(function, "__globals__", {}))}
        agents = [each for each in chain(*spaces.values()) if type(each) is type(self.head)]
        return {t.spec.name for each in agents for t in _made(each)} - {*self.own, *BUILTIN}

    @cached_property
    def own(self) -> dict[str, Tool]:
        """The tools that are not built in. Of two with one name, the later is `AGENT/NAME`."""
        own: dict[str, Tool] = {}
        for agent in self._agents:
            mine: dict[str, Tool] = {}
            for each in _made(agent):
                if mine.setdefault(name := each.spec.name, each) != each:
                    raise ValueError(f"two different tools are named {name}")
                if own.setdefault(name, each) != each:
                    if agent.name == self.head.name:
                        raise ValueError(f"give the agent with its own {name} a name of its own")
                    own[f"{agent.name}/{name}"] = each
        return own

    @cached_property
    def _inherited(self) -> tuple[str, ...]:
        """A subagent has a session of its own, so it cannot hand this one's conversation over."""
        return (*(n for n in _offered(self.head) if not n.startswith(transfer_name(""))), _SERVED)

    @cached_property
    def profile(self) -> Effect[Profile]:
        head, resolve = self.head, partial(service(Profiles).resolve, child=False)
        spec, tools = self._declare(head), (*_offered(head), _SERVED)
        caller = Profile(
            tools=tools,
            pool=self._inherited,
            rules=(spec.permissions,),
            concurrency=head.concurrency,
            max_depth=head.max_depth,
            labels=dict(head.labels),
            hold_text=head.hold_text,
        )
        own = resolve(evolve(spec, tools=tools, permissions=()), caller)
        if head.role and head.role.refusal:
            raise ValueError(head.role.refusal)
        return own.bind(partial(resolve, self._declare(head.role))) if head.role else own

    def running(
        self,
        work: Callable[[Profile], Effect[Any, RunError]],
        output: object = None,
        deps: object = None,
        tools: Sequence[Tool] = (),
        model: str | None = None,
        final: bool = False,  # An answer that is stored must stay as it is.
    ) -> Effect[Any, RunError]:
        """Do `work` with the agent's profile and code, and with what this one run was given."""
        layers, functions, shape = [self.layer], self.functions, _shape_of(output)
        if model is not None and not (isinstance(model, str) and model):
            raise TypeError(f"model takes PROVIDER/NAME, not {model!r:.60}")
        if deps is not None and not functions.has_deps:
            raise TypeError(f"declare the agent with deps={type(deps).__name__} to pass it deps")
        if deps is None and functions.has_deps:
            return kernel.fail(RunError("this agent has dependencies: pass it deps="))
        if deps is not None:
            layers.append(depending_on(deps))
        root = functions.root
        if shape or root.parse:
            root = evolve(root, schema=shape and shape.schema, parse=shape and shape.find)
            layers.append(provide(Functions).value(evolve(functions, root=root)))
        check, external = root.check(), self._external(tools)

        def given(profile: Profile) -> Effect[Any, RunError]:
            if (check, external) != (profile.check, profile.external):
                profile = evolve(profile, check=check, external=external)
            if model:
                named = (v for k, v in self.head.aliases.items() if k.lower() == model.lower())
                profile = _with_model(profile, next(named, model))
            if not shape:
                return work(profile)
            typed = work(profile).bind(lambda it: shaped(it, profile, shape.find, final))
            return typed.map(lambda answer: evolve(answer, text=shape.unwrapped(answer.text)))

        return locally(self.profile.bind(under_caller).bind(given), *layers)

    def _external(self, tools: Sequence[Tool]) -> tuple[External, ...]:
        found: dict[str, External] = {}
        for each in tools:
            if not isinstance(each, ExternalTool):
                raise TypeError(f"one run takes only tools made with `external`, not {each!r:.60}")
            name = each.spec.name
            if name in found or name in self.own or name in BUILTIN or name.startswith("mcp__"):
                raise ValueError(f"two different tools are named {name}")
            found[name] = each.described()
        return tuple(found.values())


def _members(agent: Agent[Any, Any]) -> Iterator[Agent[Any, Any] | AgentSpec]:
    yield agent
    for each in (*agent.subagents, *agent.handoffs):
        if not isinstance(each, str):
            yield from (each,) if isinstance(each, AgentSpec) else _members(each)


def _made(agent: Agent[Any, Any]) -> list[Tool]:
    return [each for each in agent.tools or () if isinstance(each, Tool)]


def _handoffs(agent: Agent[Any, Any]) -> list[str]:
    return [each if isinstance(each, str) else each.name for each in agent.handoffs]


def _offered(agent: Agent[Any, Any]) -> tuple[str, ...]:
    names = (each if isinstance(each, str) else each.spec.name for each in agent.tools or ())
    return (*names, *map(transfer_name, _handoffs(agent)), *([TASK] if agent.subagents else []))


def _code_mode(wanted: list[str]) -> Layer:
    from effectagent.features.code.tool import listing_functions

    if "run_code" in wanted:  # With a wildcard alone, a worker still has it for its clients.
        require("code")
    return listing_functions


def _code(agent: Agent[Any, Any]) -> Code:
    prompt, validate, shape = agent.prompt, agent.validate, _shape_of(agent.output)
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


def _check_deps(declared: Any, wanted: Any, who: str) -> None:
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


def _with_model(profile: Profile, model: str) -> Profile:
    window = profile.context_window if profile.model in ("", model) else None  # It suits only one.
    return evolve(profile, model=model, context_window=window, model_chosen=True)


@effect
def as_asked(profile: Profile, session: str) -> Do[Profile, RunError]:
    """An unfinished run keeps the model that was chosen for it."""
    view = yield from service(Sessions).view(session)
    kept = view.profile.model_chosen and view.answer is None and not profile.model_chosen
    return _with_model(profile, view.profile.model) if kept else profile


def _shape_of(output: Any) -> Any:
    if output is None or output is str:
        return None
    from effectagent.features.function_tools.output import Output

    return Output(output)
