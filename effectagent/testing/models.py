"""Doubles for `Model`."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from attrs import evolve, frozen

from effectagent.core.run.replies import history_problem
from effectagent.core.session.tokens import estimate, overhead, schema_text, text_of
from effectagent.domain import ModelInfo, ModelRequest, Reply, Source, TextDelta, Usage
from effectagent.domain.errors import ContextOverflow, ModelError
from effectagent.domain.messages import AssistantMessage, ToolCall
from effectagent.domain.view import DEFAULT_WINDOW
from effectagent.kernel import Do, Effect, effect, finish, is_failure, service, succeed
from effectagent.rules import delegations
from effectagent.services import Events, Model, Sessions


@frozen
class CutStream:
    """A line of a script in which the connection drops, once `text` has arrived."""

    text: str = ""


Line: TypeAlias = str | ToolCall | Sequence[str | ToolCall] | Reply | ModelError | CutStream
"""What a double does with one request. A `Reply` can also set the usage and the finish."""


def call(name: str, /, **arguments: Any) -> ToolCall:
    """Make a tool call for a script, as in `call("weather", city="Oslo")`."""
    return ToolCall("", name, json.dumps(arguments, ensure_ascii=False))


def _perform(line: Line, request: ModelRequest) -> Do[Reply, ModelError]:
    if isinstance(line, ModelError):
        raise line
    if isinstance(line, CutStream):
        yield from service(Events).emit(TextDelta(request.source, line.text))
        raise ModelError("the stream ended early", "connection")
    if not isinstance(line, Reply):
        parts = [line] if isinstance(line, str | ToolCall) else line
        text = "".join([part for part in parts if isinstance(part, str)])
        line = Reply(AssistantMessage(text, tuple([p for p in parts if not isinstance(p, str)])))
    if line.message.text and request.purpose == "turn" and request.source.session:
        yield from service(Events).emit(TextDelta(request.source, line.message.text))
    return line


@frozen
class FunctionModel:
    """A `Model` that answers each request with the line that `function` makes of it.

    The function may be async, or a program. `window` is what the model claims, in tokens.
    """

    function: Callable[[ModelRequest], Any]
    window: int = DEFAULT_WINDOW

    def info(self, model: str) -> Effect[ModelInfo]:
        return succeed(ModelInfo(self.window))

    @effect
    def complete(self, request: ModelRequest) -> Do[Reply, ModelError]:
        return (yield from _perform((yield finish(self.function(request))), request))


class ScriptedModel:
    """A `Model` that answers each request with the next line of a script.

    ```python
    from effectagent import Agent, run_pure
    from effectagent.testing import ScriptedModel, call, doubles

    model = ScriptedModel(call("read", path="menu.txt"), "There is rye.")
    world = doubles(model, files={"menu.txt": "rye"})

    answer = run_pure(Agent(tools=["read"]).ask("What is there?"), world).unwrap()
    assert answer.text == "There is rye."
    assert "rye" in model.requests[-1].messages[-1].text
    ```

    A line is text, a `call`, a list of those, a whole `Reply`, a `ModelError` to fail with, or a
    `CutStream`. A script that runs out raises `AssertionError`.

    Args:
        *script: The lines for the main agent, and for agents that your own code runs.
        agents: A script for each subagent, by name.
        summaries: A script for the summariser. Without one, every summary is the same.
        memories: A script for the facts that are saved before a compaction.
        window: The window that the model claims, in tokens.

    Attributes:
        requests: Every `ModelRequest` that it was sent, in order.
    """

    def __init__(
        self,
        *script: Line,
        agents: Mapping[str, Sequence[Line]] | None = None,
        summaries: Sequence[Line] | None = None,
        memories: Sequence[Line] | None = None,
        window: int = DEFAULT_WINDOW,
    ) -> None:
        self.requests: list[ModelRequest] = []
        self._scripts = {"the main agent": script, "summary": summaries, "memory": memories}
        self._scripts |= {f"the subagent {name!r}": lines for name, lines in (agents or {}).items()}
        self._used: Counter[str] = Counter()
        self._window = window

    def info(self, model: str) -> Effect[ModelInfo]:
        return succeed(ModelInfo(self._window))

    @effect
    def complete(self, request: ModelRequest) -> Do[Reply, ModelError]:
        self.requests.append(request)
        who: str = request.purpose
        if who == "turn":
            who = yield from self._speaker(request.source)
        if self._scripts.get(who, ()) is None:
            return Reply(AssistantMessage("Work is under way." if who == "summary" else "NONE"))
        line = self._line(who, request)
        self._used[who] += 1
        try:
            return (yield from _perform(line, request))
        except BaseException as stopped:
            if not is_failure(stopped):  # Cancelled or crashed: the line was not heard.
                self._used[who] -= 1
            raise

    def _speaker(self, source: Source) -> Do[str, Any]:
        """An agent that a tool, a hook or a workflow runs follows the main script, unless named."""
        who, sessions = f"the subagent {source.agent!r}", service(Sessions)
        if source.depth and who in self._scripts:
            return who
        parent = source.depth and (yield from sessions.view(source.session)).info.parent
        work = parent and delegations((yield from sessions.view(parent))).get(source.session)
        return who if work and work[0].after is None else "the main agent"

    def _line(self, who: str, request: ModelRequest) -> Line:
        script = self._scripts.get(who) or ()
        script = [script] if isinstance(script, str) else script
        if self._used[who] == len(script):
            raise AssertionError(
                f"The script for {who} ran out after its {len(script)} lines. "
                f"The model was last sent: {request.messages[-1]!r:.500}"
            )
        return script[self._used[who]]


class StrictModel:
    """A `Model` that refuses what a provider would: an invalid request, or one that is too long.

    Args:
        inner: The model that answers the requests which pass.
        window: The most tokens that it takes.
        advertised: The window that it claims, if you want that to be wrong.
        count: Its tokenizer. It also fills in usage that `inner` leaves out.

    Attributes:
        refusals: The errors that it has given, in order.
    """

    def __init__(
        self,
        inner: Model,
        window: int = DEFAULT_WINDOW,
        *,
        advertised: int | None = None,
        count: Callable[[str], int] = estimate,
    ) -> None:
        self.refusals: list[ModelError] = []
        self._inner, self._window, self._count = inner, window, count
        self._advertised = advertised or window

    def info(self, model: str) -> Effect[ModelInfo]:
        return succeed(ModelInfo(self._advertised))

    @effect
    def complete(self, request: ModelRequest) -> Do[Reply, ModelError]:
        tokens = self._count(f"{request.system}\n{schema_text(request.tools)}")
        tokens += sum(self._count(text_of(m)) + overhead(m) for m in request.messages)
        if (problem := history_problem(request.messages)) or tokens > self._window:
            long = f"prompt is too long: {tokens} tokens > {self._window} maximum"
            overflow = ContextOverflow(long, limit=self._window)
            self.refusals.append(ModelError(f"invalid request: {problem}") if problem else overflow)
            raise self.refusals[-1]
        reply: Reply = yield from finish(self._inner.complete(request))
        if reply.usage.total:
            return reply
        output = self._count(text_of(reply.message)) + overhead(reply.message)
        return evolve(reply, usage=Usage(tokens, output))
