"""Tools, and the services that find and run them."""

from __future__ import annotations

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
    RunError,
    ToolCall,
    ToolError,
    ToolProgress,
    ToolSpec,
    Usage,
    View,
)
from effectagent.domain.messages import NO_USAGE
from effectagent.kernel import Effect, service, succeed
from effectagent.kernel.threads import at_once
from effectagent.services.core import Events

Deps = TypeVar("Deps", covariant=True, default=Any)
_NO_DEPS: Any = None


@frozen(slots=False)
class ToolContext(Generic[Deps]):
    """Where a call is made, and with what. A tool gets it by annotating a parameter with it.

    Write `ToolContext[MyDeps]` to give `deps` a type. Prompt functions and validators get one too.
    """

    view: View = field(repr=False)
    key: str  # Unique in the session, and the same if the call runs again.
    deps: Deps = field(default=_NO_DEPS, repr=False, eq=False)  # What the run was given.

    def progress(
        self, text: str = "", done: float | None = None, total: float | None = None
    ) -> Effect[None]:
        """Tell whoever watches the run how far this call has come, as a `ToolProgress` event.

        An `async` tool awaits this, and a plain function just calls it. It is not stored, and the
        model does not see it.
        """
        for each in self.view.calls:
            if each.key == self.key:
                event = ToolProgress(self.view.source, each.call, text, done, total)
                return at_once(service(Events).emit(event))
        return succeed(None)


@frozen(slots=False)
class ToolOutput:
    """What a tool returns when text is not enough."""

    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False
    # Notes by name that every summary repeats verbatim. An empty one ends at a summary or prune.
    pins: Mapping[str, str] = field(factory=dict, hash=False)
    protected: bool = False  # Never pruned.
    usage: Usage = NO_USAGE  # Spent on the run's behalf.


@frozen
class Tool:
    """Make one with `tool`. `run` and `needs` take the arguments as JSON."""

    spec: ToolSpec
    run: Callable[[str, ToolContext], Effect[ToolOutput, Any]] = field(repr=False, eq=False)
    needs: Callable[[str, ToolContext], Effect[Sequence[Access], Any]] | None = field(
        default=None, repr=False, eq=False
    )
    timeout: float | None = None
    function: Callable[..., Any] | None = field(default=None, repr=False)  # What it was made from.
    # Says what is wrong with the arguments, if anything is, before a person is asked about them.
    check: Callable[[str], str | None] | None = field(default=None, repr=False, eq=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, as a test of it would."""
        if self.function is None:
            raise TypeError(f"the tool {self.spec.name} was not made from a function")
        return self.function(*args, **kwargs)


class Tools(Protocol):
    def offer(self, profile: Profile) -> Effect[tuple[ToolSpec, ...]]:
        """The tools that this agent may call, in a stable order."""

    def needs(self, call: ToolCall, context: ToolContext) -> Effect[Sequence[Access], ToolError]:
        """What the call would do, for the permission rules to judge."""

    def run(self, call: ToolCall, context: ToolContext) -> Effect[ToolOutput, ToolError | RunError]:
        """Run a call that was allowed."""


class Catalog(Protocol):
    """What an `Agent` brings along: its code, which no log can hold."""

    def tools(self) -> Effect[Mapping[str, Tool]]:
        """Its tools and its subagents', by name."""

    def agents(self) -> Effect[Sequence[AgentSpec]]:
        """Its declared subagents."""

    def aliases(self) -> Effect[Mapping[str, str]]:
        """The models that names like `sonnet` in agent files stand for."""


class Mcp(Protocol):
    """MCP servers. Their tools are named `mcp__SERVER__TOOL`."""

    def tools(self) -> Effect[Mapping[str, Tool]]:
        """The tools of every server that came up, by name."""

    def instructions(self) -> Effect[Sequence[Instructions]]:
        """What each server says about its use."""
