"""Tools, and the services that find and run them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol

from attrs import field, frozen
from typing_extensions import TypeVar

from effectagent.domain import (
    Access,
    AgentSpec,
    Image,
    Instructions,
    Profile,
    Question,
    Refuse,
    Ruling,
    RunError,
    Supply,
    ToolCall,
    ToolError,
    ToolProgress,
    ToolSpec,
    Usage,
    View,
)
from effectagent.domain.agents import External
from effectagent.domain.messages import NO_USAGE
from effectagent.kernel import Do, Effect, at_once, effect, service, succeed
from effectagent.services.core import Events

Deps = TypeVar("Deps", covariant=True, default=Any)
_NO_DEPS: Any = None


@frozen
class ToolContext(Generic[Deps]):
    """What a tool can know of the run that calls it.

    A tool gets one by annotating a parameter with this class. The model does not see that
    parameter. Prompt functions and validators get a context too.

    ```python
    from dataclasses import dataclass

    from effectagent import Agent, ToolContext


    @dataclass
    class Shop:
        stock: dict[str, int]


    def count(context: ToolContext[Shop], item: str) -> int:
        # The model sees only `item`.
        return context.deps.stock.get(item, 0)


    agent = Agent(deps=Shop, tools=[count])
    ```

    Attributes:
        view: The session as it is now. `view.info` has its id and its owner.
        key: Names this call within the session. It stays the same if the call runs again, so with
            the session's id it makes an idempotency key.
        deps: What the run was given as `deps=`. Write `ToolContext[Shop]` to give it a type.
    """

    view: View = field(repr=False)
    key: str
    deps: Deps = field(default=_NO_DEPS, repr=False, eq=False)

    def progress(
        self, text: str = "", done: float | None = None, total: float | None = None
    ) -> Effect[None]:
        """Tell whoever watches the run how far this call has come, as a `ToolProgress` event.

        An `async` tool awaits this, and a plain function just calls it. It is not stored, and the
        model does not see it.
        """
        if not (running := self.view.turn.call(self.key)):
            return succeed(None)
        event = ToolProgress(self.view.source, running.call, text, done, total)
        return at_once(service(Events).emit(event))


@frozen
class ToolOutput:
    """What a tool returns when text alone is not enough.

    Attributes:
        text: What the model is told.
        images: Pictures to show the model.
        is_error: Tell the model that the call failed.
        pins: Notes by name, which every summary repeats word for word. A note that is empty ends at
            the next summary or prune.
        protected: Never prune this result.
        usage: What the tool spent on models. It counts towards the run's usage.
        is_text: A program that calls the tool gets a `str`, even if the text looks like JSON.
    """

    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False
    pins: Mapping[str, str] = field(factory=dict, hash=False)
    protected: bool = False
    usage: Usage = NO_USAGE
    is_text: bool = field(default=False, eq=False, repr=False)


@frozen
class Tool:
    """A tool as the loop uses it. Make one with `tool`. Calling it calls its function.

    Attributes:
        spec: What the model is told of it.
        run: Runs a call. It takes the arguments as JSON text.
        needs: Says what a call would do, for the permission rules to judge. It takes the same.
        timeout: The seconds after which the model gets an error result.
        function: The function that it was made from, if there is one.
        offer: Decides whether an agent gets the tool, even if its list does not name it. It takes
            the profile and the tools that the list names, and gives the spec to offer, or None.
    """

    spec: ToolSpec
    run: Callable[[str, ToolContext], Effect[ToolOutput, Any]] = field(repr=False, eq=False)
    needs: Callable[[str, ToolContext], Effect[Sequence[Access], Any]] | None = field(
        default=None, repr=False, eq=False
    )
    timeout: float | None = None
    function: Callable[..., Any] | None = field(default=None, repr=False)
    # Says what is wrong with the arguments, if anything is, before a person is asked about them.
    check: Callable[[str], str | None] | None = field(default=None, repr=False, eq=False)
    offer: Callable[[Profile, Mapping[str, ToolSpec]], Effect[ToolSpec | None]] | None = field(
        default=None, repr=False, eq=False, kw_only=True
    )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, as a test of it would."""
        if self.function is None:
            raise TypeError(f"the tool {self.spec.name} was not made from a function")
        return self.function(*args, **kwargs)


class Tools(Protocol):
    """Offers tools to the model, and runs its calls. Wrap `run` to act on every call.

    Laws:

    - `offer` keeps a stable order, since any change costs the provider's whole cache.
    - `needs` changes nothing, since it is called before the call is allowed.
    - A call that the rules deny never runs, whatever `needs` says and however a layer rewrites it.
    - API keys are masked in what `run` gives.
    - What `run` raises becomes an error result for the model.

    The loop enforces the last three for any implementation.
    """

    def offer(self, profile: Profile) -> Effect[tuple[ToolSpec, ...]]:
        """Give the tools that this agent may call."""

    def needs(self, call: ToolCall, context: ToolContext) -> Effect[Sequence[Access], ToolError]:
        """Say what the call would do, for the permission rules to judge."""

    def run(self, call: ToolCall, context: ToolContext) -> Effect[ToolOutput, ToolError | RunError]:
        """Run a call that was allowed."""


class Steps(Protocol):
    """Wrap `run` to act on each step of a workflow, as you wrap `Tools.run` for tools.

    Laws:

    - A step whose result is stored does not come here again.
    """

    def run(self, call: ToolCall, context: ToolContext, work: Effect[str, Any]) -> Effect[str, Any]:
        """Do `work`, which gives the step's result as JSON."""
        return work


class Catalog(Protocol):
    """An agent's code, which no log can hold. `Agent.layer` provides it.

    Laws:

    - A process that resumes a session must offer the same tools under the same names, since the log
      holds only the names.
    """

    def tools(self) -> Effect[Mapping[str, Tool]]:
        """Give the tools of the agent and of its subagents, by name.

        Where two agents have different tools of one name, the later is under `AGENT/NAME`.
        """

    def agents(self) -> Effect[Sequence[AgentSpec]]:
        """Give the subagents that the agent declares."""

    def aliases(self) -> Effect[Mapping[str, str]]:
        """Give the models that names such as `sonnet` in agent files stand for."""


class Mcp(Protocol):
    """The tools of MCP servers. The `mcp_servers` layer provides it.

    Laws:

    - A tool is named `mcp__SERVER__TOOL`.
    - A server that does not start is left out. It fails neither the other servers nor the run.
    """

    def tools(self) -> Effect[Mapping[str, Tool]]:
        """Give the tools of every server that has started, by name."""

    def instructions(self) -> Effect[Sequence[Instructions]]:
        """Give what each server says about how to use it."""


class Questions(Protocol):
    """Puts an open call's questions to `Approval`, or else leaves them in the log.

    Laws:

    - An answer is stored before it is given.
    """

    def put(self, draft: Question, consulting: bool = True) -> Effect[Ruling, RunError]:
        """Give what `Approval` says, if `consulting`. Else store the question, and pause."""

    def ask(
        self, context: ToolContext, message: str, schema: Mapping[str, Any], number: int = 0
    ) -> Effect[Supply | Refuse, RunError]:
        """Get a value that fits `schema`, or pause the run until someone gives one.

        After a pause the call runs again from its start, and gets the answers that it has had. So
        ask before you do anything that must not be done twice. `number` counts the questions that
        this call has asked so far.
        """


@effect
def supplied(
    context: ToolContext,
    message: str,
    schema: Mapping[str, Any],
    problem_with: Callable[[object], str | None] = lambda _: None,
) -> Do[ToolOutput, RunError]:
    """The result of an external tool: whatever is supplied for it."""
    given = yield from service(Questions).ask(context, message, schema)
    if isinstance(given, Refuse):
        reason = given.reason.strip() and f" The reason: {given.reason.strip()}"
        return ToolOutput(f"No result: the request was refused.{reason}", is_error=True)
    if problem := problem_with(value := given.value):
        return ToolOutput(f"The result that was supplied is invalid: {problem}", is_error=True)
    is_text = isinstance(value, str)
    return ToolOutput(value if is_text else json.dumps(value, ensure_ascii=False), is_text=is_text)


def waiting_tool(given: External) -> Tool:
    """The tool that a stored description stands for."""
    return Tool(given.spec, lambda _, context: supplied(context, "", given.result))
