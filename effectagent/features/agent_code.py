"""An agent's own functions, which no log can hold: its prompt, its validators, its dependencies."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from attrs import evolve, field, frozen
from returns.result import Failure, Result

from effectagent.domain import (
    AgentSpec,
    Check,
    InvalidOutput,
    Paused,
    Profile,
    RunError,
    ToolCall,
    ToolError,
    ToolSpec,
    View,
)
from effectagent.kernel import (
    Do,
    Effect,
    Interpreter,
    Layer,
    around,
    blocking,
    catch,
    effect,
    fail,
    finish,
    provide,
    service,
    succeed,
)
from effectagent.services import (
    Profiles,
    Review,
    SystemPrompt,
    ToolContext,
    ToolOutput,
    Tools,
)

Parser = Callable[[str], Result[Any, str]]


class Dependencies(Protocol):
    def get(self) -> Effect[Any]:
        """What the caller gave this run."""


@frozen
class _Given:
    _value: object = field(repr=False)

    def get(self) -> Effect[Any]:
        return succeed(self._value)


def depending_on(value: object) -> Layer:
    return provide(Dependencies).value(_Given(value))


@around(Tools.needs)
def _needs_with_deps(inner: Tools, call: ToolCall, context: ToolContext) -> Do[Any, ToolError]:
    deps = yield from service(Dependencies).get()
    return (yield from inner.needs(call, evolve(context, deps=deps)))


@around(Tools.run)
def _run_with_deps(
    inner: Tools, call: ToolCall, context: ToolContext
) -> Do[ToolOutput, ToolError | RunError]:
    deps = yield from service(Dependencies).get()
    return (yield from inner.run(call, evolve(context, deps=deps)))


INJECTING = Interpreter(_needs_with_deps, _run_with_deps)
"""Puts the run's dependencies in the context of each tool call."""


@effect
def invoke(function: Callable[..., Any], *arguments: Any) -> Do[Any, Any]:
    """Call a user's function of any kind. A plain one may block, so it gets a thread."""
    work = partial(function, *arguments)
    returned = work() if inspect.iscoroutinefunction(function) else (yield from blocking(work))
    return (yield from finish(returned))


@frozen
class Code:
    """The functions of one agent."""

    prompt: Callable[..., Any] | None = None
    validators: tuple[Callable[..., Any], ...] = ()
    retries: int = 3
    schema: Mapping[str, Any] | None = field(default=None, hash=False)  # Of its `output`.
    parse: Parser | None = None

    def check(self) -> Check | None:
        if self.schema is None and not self.validators:
            return None
        return Check(self.schema, bool(self.validators), self.retries)


@frozen
class Functions:
    """Those of the agent that was asked, and of its subagents by name."""

    root: Code = Code()
    subagents: Mapping[str, Code] = field(factory=dict, hash=False)
    has_deps: bool = False
    name: str = ""  # The root's.

    @effect
    def check_for(self, subagent: str) -> Check | None:
        return self.subagents.get(subagent, Code()).check()

    @effect
    def prompt(self, view: View) -> Do[str, RunError]:
        if (function := self._of(view).prompt) is None:
            return view.profile.prompt
        text = yield from self._call(function, view)
        if not isinstance(text, str):
            raise TypeError(f"the prompt of {view.profile.name} gave {text!r:.60}, which is no str")
        return text

    @effect
    def objection(self, view: View, draft: str) -> Do[str | None, RunError]:
        """What is wrong with the draft, if anything is."""
        check = view.profile.check or Check()
        parse = (self._of(view).parse or self.root.parse) if check.schema is not None else None
        lacks_class = check.schema is not None and parse is None
        if lacks_class or (check.validated and not self._of(view).validators):
            problem = f"only the program that asked {view.profile.name} can check its answer"
            raise (RunError if view.info.is_subagents else Paused)(problem, session=view.info.id)

        parsed = parse(draft) if parse else None
        if isinstance(parsed, Failure):
            problem, advice = parsed.failure(), "Answer with the corrected JSON alone."
        elif found := (yield from self._objection(view, parsed.unwrap() if parsed else draft)):
            problem, advice = found.rstrip("."), "Answer again."
        else:
            return None
        if (repairs := view.progress.repairs) >= check.retries:
            problem = f"the answer is still invalid after {repairs} repairs: {problem}"
            return (yield from fail(InvalidOutput(problem, draft)))
        return f"That is not valid: {problem}. {advice}"

    def _objection(self, view: View, value: object) -> Do[str | None, RunError]:
        for validator in self._of(view).validators:
            said = yield from catch(ToolError)(self._call(validator, view, value))
            if said is False or isinstance(said, ToolError):
                return (said and said.message) or "a check of the answer failed"
            if not (said is None or said is True or said is value):
                # It may be meant as an objection or as a new value, and neither may be dropped.
                raise TypeError(f"a validator gave {said!r:.60}: return None, or raise Retry")
        return None

    def _of(self, view: View) -> Code:
        name, below = view.profile.name, view.info.is_subagents
        if name in self.subagents and (below or name != self.name):
            return self.subagents[name]
        return self.root if name == self.name or not below else Code()

    def _call(self, function: Callable[..., Any], view: View, *rest: object) -> Effect[Any, Any]:
        """The context comes first, for a function that has a parameter for it."""
        parameters = inspect.signature(function).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
        if len(required) <= len(rest):
            return invoke(function, *rest)
        deps = service(Dependencies).get() if self.has_deps else succeed(None)
        return deps.bind(lambda given: invoke(function, ToolContext(view, "", given), *rest))


_functions = service(Functions)


@around(Review.objection)
def _validating(inner: Review, view: View, draft: str) -> Do[str | None, RunError]:
    return (yield from _functions.objection(view, draft)) or (
        yield from inner.objection(view, draft)
    )


@around(SystemPrompt.build)
def _prompting(
    inner: SystemPrompt, view: View, tools: Sequence[ToolSpec], window: int
) -> Do[dict[str, str], Any]:
    if (prompt := (yield from _functions.prompt(view))) != view.profile.prompt:
        view = evolve(view, profile=evolve(view.profile, prompt=prompt))
    return (yield from inner.build(view, tools, window))


@around(Profiles.resolve)
def _checking(inner: Profiles, spec: AgentSpec, above: Profile, *, child: bool) -> Do[Profile]:
    if child:  # What the caller asked of one run holds for the agent that it asked.
        check = yield from _functions.check_for(spec.name)
        above = evolve(above, check=check, external=(), reviewed=False)
    return (yield from inner.resolve(spec, above, child=child))


AGENT_CODE = Interpreter(provide(Functions).value(Functions()), _validating, _prompting, _checking)
