"""An agent's own functions, which no log can hold: its prompt, its validators, its dependencies."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from attrs import evolve, field, frozen
from returns.result import Failure, Result

from effectagent import ToolError, around, kernel
from effectagent.domain import AgentSpec, Check, InvalidOutput, Paused, Profile, RunError, View
from effectagent.features.function_tools.guided import has_more
from effectagent.kernel import Do, Interpreter, Layer, blocking, effect, finish, provide, service
from effectagent.services import Profiles, Review, SystemPrompt, ToolContext, Tools


@frozen
class Dependencies:
    """What the caller gave this run. As a service, so that an agent in a tool has its own."""

    _value: object = field(repr=False)

    @effect
    def get(self) -> object:
        return self._value


def depending_on(value: object) -> Layer:
    return provide(Dependencies).value(Dependencies(value))


def _injecting(method: Any) -> Layer:
    def hook(inner: Tools, call: object, context: ToolContext) -> Do[Any, Any]:
        deps = yield from service(Dependencies).get()
        return (yield from getattr(inner, method.__name__)(call, evolve(context, deps=deps)))

    return around(method)(hook)


INJECTING = Interpreter(_injecting(Tools.needs), _injecting(Tools.run))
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
    parse: Callable[[str], Result[Any, str]] | None = None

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

    def of(self, view: View) -> Code:
        name, below = view.profile.name, view.info.is_subagents
        if name in self.subagents and (below or name != self.name):
            return self.subagents[name]
        return self.root if name == self.name or not below else Code()


FUNCTIONS = kernel.provided(Functions)


def _call(function: Callable[..., Any], view: View, *rest: object) -> Do[Any, Any]:
    """The context comes first, for a function that has a parameter for it."""
    parameters = inspect.signature(function).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    if len(required) > len(rest):
        deps = (yield service(Dependencies).get()) if (yield FUNCTIONS).has_deps else None
        rest = (ToolContext(view, "", deps), *rest)
    return (yield from invoke(function, *rest))


@around(Review.objection)
def _validating(inner: Review, view: View, draft: str) -> Do[str | None, RunError]:
    functions, check = (yield FUNCTIONS), view.profile.check or Check()
    code, is_typed = functions.of(view), check.schema is not None
    parse = (code.parse or functions.root.parse) if is_typed else None
    if (is_typed and parse is None) or (check.validated and not code.validators):
        problem = f"only the program that asked {view.profile.name} can check its answer"
        raise (RunError if view.info.is_subagents else Paused)(problem, session=view.info.id)

    parsed = parse(draft) if parse else None
    if isinstance(parsed, Failure):
        problem, advice = parsed.failure(), "Answer with the corrected JSON alone."
    elif parsed and view.profile.hold_text and has_more(draft, check.schema):
        problem, advice = "it holds more than the schema asks for", "Answer with that JSON alone."
    elif found := (yield from _objection(code, view, parsed.unwrap() if parsed else draft)):
        problem, advice = found.rstrip("."), "Answer again."
    else:
        return (yield from inner.objection(view, draft))
    if (tries := view.progress.repairs) >= check.retries:
        raise InvalidOutput(f"the answer is still invalid after {tries} repairs: {problem}", draft)
    return f"That is not valid: {problem}. {advice}"


def _objection(code: Code, view: View, value: object) -> Do[str | None, RunError]:
    for validator in code.validators:
        try:
            if (said := (yield from _call(validator, view, value))) is False:
                raise ToolError("")
        except ToolError as error:
            return error.message or "a check of the answer failed"
        if not (said is None or said is True or said is value):
            # It may be meant as an objection or as a new value, and neither may be dropped.
            raise TypeError(f"a validator gave {said!r:.60}: return None, or raise Retry")
    return None


@around(SystemPrompt.build)
def _prompting(inner: SystemPrompt, view: View, tools: Any, window: int) -> Do[dict[str, str], Any]:
    if (function := (yield FUNCTIONS).of(view).prompt) is not None:
        if not isinstance(text := (yield from _call(function, view)), str):
            raise TypeError(f"the prompt of {view.profile.name} gave {text!r:.60}, which is no str")
        view = evolve(view, profile=evolve(view.profile, prompt=text))
    return (yield from inner.build(view, tools, window))


@around(Profiles.resolve)
def _checking(inner: Profiles, spec: AgentSpec, above: Profile, *, child: bool) -> Do[Profile]:
    if child:  # What the caller asked of one run holds for the agent that it asked.
        check = (yield FUNCTIONS).subagents.get(spec.name, Code()).check()
        above = evolve(above, check=check, external=(), reviewed=False)
    return (yield from inner.resolve(spec, above, child=child))


AGENT_CODE = Interpreter(provide(Functions).value(Functions()), _validating, _prompting, _checking)
