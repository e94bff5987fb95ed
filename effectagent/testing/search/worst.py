"""The worst model that fits the tools' schemas."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from attrs import evolve

from effectagent.domain import (
    AssistantMessage,
    ModelError,
    ModelRequest,
    Reply,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from effectagent.kernel import Effect
from effectagent.testing.models import Line, ScriptedModel, call
from effectagent.testing.scripted import DONE
from effectagent.testing.search.dice import ANSWER, HOW, Dice, among
from effectagent.testing.search.values import Values

_HOWS = ("beside the next", "twice in a row", "twice at once")
# Which share of its calls a world makes in those ways, and how often in each.
_HABITS = ((0.1, _HOWS), (0.4, _HOWS), (0.7, _HOWS), (0.8, (*_HOWS[:1] * 12, *_HOWS)))
_MOST_REPEATS = 5  # With one more, the loop would end the run as `Stuck`.
_OURS = ("general-purpose", "explore")  # The user's bugs are seldom behind these subagents.


class WorstModel(ScriptedModel):
    """A script that is written as it is read, so that the pasted one does just the same."""

    def __init__(self, dice: Dice, calls: int, given: Mapping[str, Any]) -> None:
        super().__init__()
        self._dice, self._most = dice, calls
        self.written: dict[str | None, list[Line]] = defaultdict(list)  # By subagent.
        self.rolls: dict[str, bytes] = {}  # By the id of a call.
        self.latest: dict[str, bytes] = {}  # By session.
        self._values: dict[str, Values] = defaultdict(lambda: Values(dice, given))
        self._made: dict[str, list[ToolCall]] = defaultdict(list)  # In each session's run.
        self._again: dict[str, tuple[ToolCall, bytes]] = {}

    def values(self, session: str) -> Values:
        """An agent can tell its subagents all that it knows, so a tree has one stock."""
        return self._values[session.partition("/")[0]]

    def complete(self, request: ModelRequest) -> Effect[Reply, ModelError]:
        self._scripts.setdefault(f"the subagent {request.source.agent!r}", ())  # Each has its own.
        return super().complete(request)

    def _line(self, who: str, request: ModelRequest) -> Line:
        lines = self.written[request.source.agent if request.source.depth else None]
        if self._used[who] == len(lines):
            lines.append(self._write(request))
        return lines[self._used[who]]

    def _write(self, request: ModelRequest) -> Line:
        session, values = request.source.session, self._read(request)
        calls: list[ToolCall] = []

        def add(wanted: ToolCall, roll: bytes) -> None:
            self._made[session].append(wanted)
            calls.append(evolve(wanted, id=f"drawn{len(self.rolls)}"))
            self.rolls[calls[-1].id] = roll

        if (again := self._again.pop(session, None)) and request.allow_calls:
            add(*again)
        how: str | None = "beside the next" if not calls else None
        while how == "beside the next":
            tool, roll = self._tool(request), self._dice.roll()
            self.latest[session] = roll
            if tool is None:
                break
            add(wanted := call(tool.name, **self._arguments(tool, request, roll)), roll)
            how = among(roll[HOW], *self._dice.habit("how", *_HABITS))
            if (
                tool.delegates and how != "beside the next"
            ):  # The copy's own calls would not shrink.
                how = None
            calm = bytes(ANSWER) + roll[ANSWER:]
            if how == "twice at once":
                add(wanted, calm)
            elif how == "twice in a row":
                self._again[session] = wanted, calm
        if calls:
            return calls[0] if len(calls) == 1 else calls
        self._made[session].clear()
        rank, schema = partial(self._dice.rank, roll), request.output_schema
        if schema is not None:
            return json.dumps(values.whole(schema, "", rank))
        return (rank(0) and values.whole({"type": "string"}, "answer", rank).strip()) or DONE

    def _read(self, request: ModelRequest) -> Values:
        values, sent = self.values(request.source.session), {}
        for message in request.messages:
            if isinstance(message, AssistantMessage):
                sent = {each.id: each.arguments for each in message.calls}
            elif isinstance(message, ToolResult):
                echo = sent.get(message.call_id, "")
                values.read(
                    "lore" if message.is_error else "result", message.text, message.name, echo
                )
            else:
                values.read("prompt", message.text)
        for text in (request.system, *(tool.description for tool in request.tools)):
            values.read("lore", text)
        return values

    def _tool(self, request: ModelRequest) -> ToolSpec | None:
        """The next tool to call. None ends the reply."""
        dice, made = self._dice, self._made[request.source.session]
        tools = [tool for tool in request.tools if not tool.hosted and tool.name != "recall"]
        if not request.allow_calls or len(made) >= self._most or _is_looping(made):
            tools = []
        used, last = {each.name for each in made}, made[-1].name if made else None
        bias, orderly = dice.habit("bias", 0, 0, 1, 3), dice.habit("orderly", 1, 1, 8)
        hasty, values = dice.habit("hasty", 0.15, 0.15, 1), self.values(request.source.session)
        names = [None, *(tool.name for tool in tools)]
        weights = [
            (0.01 + dice.chance(tool.name) ** bias)
            * (1 if tool.name in used else 2)
            * (1 if values.is_ready(tool.parameters) else hasty)
            * (orderly if before == last else 1)  # Tools are mostly listed in their order of use.
            for before, tool in zip(names, tools, strict=False)
        ]
        stop = dice.habit("brief", 0.02, 0.05, 0.25) if made else 0.05
        # Starting an agent costs as much as a few calls.
        if len(self.rolls) + 3 * len(self._made) > self._most or all(
            name in _OURS for name in names[1:]
        ):
            stop = 2 if made else 0.5  # Each agent of a long program gets a turn, but a short one.
        number = dice.index([stop * sum(weights) or 1, *weights])
        return tools[number - 1] if number else None

    def _arguments(self, tool: ToolSpec, request: ModelRequest, roll: bytes) -> Any:
        # Only the description of `task` lists the subagents.
        agents = re.findall(r"(?m)^- ([^:\s]+)", tool.description) if tool.delegates else []
        if not agents or "prompt" not in tool.parameters.get("required", ()):
            rank = partial(self._dice.rank, roll)
            return self.values(request.source.session).whole(tool.parameters, tool.name, rank)
        asked = next(each.text for each in request.messages if isinstance(each, UserMessage))
        agent = among(roll[-1], 1, [name for name in agents if name not in _OURS] * 3 + agents)
        return {"agent": agent, "prompt": asked, **({"background": True} if roll[-2] > 224 else {})}


def _is_looping(made: Sequence[ToolCall]) -> bool:
    """Whether the calls so far end in one short cycle. Some replies have yet to be repeated."""
    times = _MOST_REPEATS - 1
    return bool(made) and any([*made[-n:]] * times == made[-n * times :] for n in range(1, 5))
