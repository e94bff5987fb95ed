"""The worst model that fits the tools' schemas."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from attrs import evolve

from effectagent.domain import ModelRequest, ToolSpec
from effectagent.domain.messages import AssistantMessage, ToolCall, ToolResult, UserMessage
from effectagent.testing.models import Line, ScriptedModel, call
from effectagent.testing.search.dice import ANSWER, COPIES, HOW, KEEP, Dice, among
from effectagent.testing.search.values import Source, Values
from effectagent.testing.world import DONE

_HOWS = (_BESIDE := "beside the next", "twice in a row", "several at once")
# Which share of its calls a world makes in those ways, and how often in each.
_HABITS = ((0.04, _HOWS), (0.3, _HOWS), (0.7, _HOWS), (0.8, (*_HOWS[:1] * 12, *_HOWS)))
_MOST_REPEATS = 5  # With one more, the loop would end the run as `Stuck`.
_STEERED = 3
_OURS = ("general-purpose", "explore")  # The user's bugs are seldom behind these subagents.
_REFUSAL = re.compile(r"(?i)\W*(error|no|not|invalid|unknown|cannot|denied|refused|failed)\b").match


class WorstModel(ScriptedModel):
    """A script that is written as it is read, so that the pasted one does just the same."""

    def __init__(self, dice: Dice, calls: int, given: Mapping[str, Any]) -> None:
        super().__init__()
        self._dice, self._most = dice, calls
        self.written: dict[str | None, list[Line]] = defaultdict(list)  # By subagent.
        self.rolls: dict[str, bytes] = {}  # By the id of a call.
        self.latest: dict[str, bytes] = {}  # By session.
        self._values: dict[str, Values] = defaultdict(lambda: Values(dice, given))
        self._made: dict[str, list[list[ToolCall]]] = defaultdict(list)  # Each run's replies.
        self._unheard: dict[str, list[tuple[str, str, int]]] = {}  # Names, values and ranks.
        self._tried: set[tuple[str, str, str]] = set()
        self._failed: set[tuple[str, str]] = set()
        self._proven: dict[str, dict[str, int]] = defaultdict(dict)
        self._again: dict[str, tuple[ToolCall, bytes]] = {}

    def values(self, session: str) -> Values:
        """An agent can tell its subagents all that it knows, so a tree has one stock."""
        return self._values[session.partition("/")[0]]

    def _speaker(self, source: Any) -> Any:
        self._scripts.setdefault(f"the subagent {source.agent!r}", ())  # Each has its own.
        return super()._speaker(source)

    def _line(self, who: str, request: ModelRequest) -> Line:
        lines = self.written[request.source.agent if request.source.depth else None]
        if self._used[who] == len(lines):
            lines.append(self._write(request))
        return lines[self._used[who]]

    def _write(self, request: ModelRequest) -> Line:
        session, values = request.source.session, self._read(request)
        calls: list[ToolCall] = []
        self._made[session].append(reply := list[ToolCall]())

        def add(wanted: ToolCall, roll: bytes) -> None:
            reply.append(wanted)
            calls.append(evolve(wanted, id=f"drawn{len(self.rolls)}"))
            self.rolls[calls[-1].id] = roll

        if (again := self._again.pop(session, None)) and self._room(request):
            add(*again)
        how = None if calls else _BESIDE
        while how == _BESIDE:
            tool, roll = self._tool(request), self._dice.roll()
            self.latest[session] = roll
            if tool is None:
                break
            wanted = call(tool.name, **self._arguments(tool, request, roll))
            if not roll[KEEP]:
                continue
            add(wanted, roll)
            how = among(roll[HOW], *self._dice.habit("how", *_HABITS))
            calm = bytes(ANSWER) + roll[ANSWER:]
            if tool.delegates:  # The calls of a copy would not shrink away with it.
                continue
            if how == "twice in a row":
                self._again[session] = wanted, calm
            elif how == "several at once":
                copies = among(roll[COPIES], 0.3, range(2, 12)) or 1
                for _ in range(min(copies, self._room(request))):
                    add(wanted, calm)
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
                source: Source = "lore" if message.is_error else "result"
                values.read(source, message.text, message.name, sent.get(message.call_id, ""))
                for name, value, rank in self._unheard.pop(message.call_id, ()):
                    if message.is_error or _REFUSAL(message.text):
                        self._failed.add((name, value))
                    else:
                        self._proven[name][value] = rank
            else:
                values.read("prompt", message.text)
        for text in (request.system, *(tool.description for tool in request.tools)):
            values.read("lore", text)
        return values

    def _room(self, request: ModelRequest) -> int:
        """How many more calls the run may make."""
        *past, _ = replies = self._made[request.source.session]
        cycles = (past[-n:] * _MOST_REPEATS == past[-n * _MOST_REPEATS :] for n in range(1, 5))
        is_over = not request.allow_calls or (past and any(cycles))
        return 0 if is_over else max(self._most - sum(map(len, replies)), 0)

    def _tool(self, request: ModelRequest) -> ToolSpec | None:
        """The next tool to call. None ends the reply."""
        dice, values = self._dice, self.values(request.source.session)
        made = [each.name for reply in self._made[request.source.session] for each in reply]
        tools = [tool for tool in request.tools if not tool.hosted and tool.name != "recall"]
        tools = tools if self._room(request) else []
        bias, orderly = dice.habit("bias", 0, 0, 1, 3), dice.habit("orderly", 1, 1, 8)

        def promise(tool: ToolSpec) -> float:
            """Low while a text that it needs is unknown, and high if one has just come to light."""
            fields = tool.parameters.get("properties", {})
            texts = [name for name in fields if _is_text(fields[name])]
            known = {name: values.named(name) for name in texts}
            if not all(known.get(name, True) for name in tool.parameters.get("required", ())):
                return dice.habit("hasty", 0.2, 1, 1)
            fresh = ((tool.name, name, repr(each)) for name in known for each in known[name])
            return 1 if self._tried.issuperset(fresh) else dice.habit("eager", 1, 4)

        weights = [
            (0.01 + dice.chance(tool.name) ** bias)
            * promise(tool)
            * (1 if tool.name in made else 2)
            # Tools are mostly listed in their order of use.
            * (orderly if [each.name for each in tools[:number][-1:]] == made[-1:] else 1)
            for number, tool in enumerate(tools)
        ]
        stop = dice.habit("brief", 0.01, 0.03, 0.2) if made else 0.05
        if len(self.rolls) + 3 * len(self._made) - 3 > self._most:  # An agent costs a few calls.
            stop = 2 if made else 0.5  # Each agent of a long program gets a turn, but a short one.
        number = dice.index([stop * sum(weights) or 1, *weights])
        return tools[number - 1] if number else None

    def _arguments(self, tool: ToolSpec, request: ModelRequest, roll: bytes) -> Any:
        # Only the description of `task` lists the subagents.
        agents = re.findall(r"(?m)^- ([^:\s]+)", tool.description) if tool.delegates else []
        if agents and "prompt" in tool.parameters.get("required", ()):
            asked = next(each.text for each in request.messages if isinstance(each, UserMessage))
            agent = among(roll[-1], 1, [name for name in agents if name not in _OURS] * 3 + agents)
            behind = {"background": True} if roll[-2] > 224 else {}
            return {"agent": agent, "prompt": asked, **behind}
        dice, values = self._dice, self.values(request.source.session)
        names = list(tool.parameters.get("properties", ()))
        ranks = [dice.rank(roll, position) for position in range(len(names) + 1)]
        make = partial(values.whole, tool.parameters, tool.name, ranks.__getitem__)
        curious = dice.habit("curious", 0, 0, 0.8)
        for position, name in enumerate(names[:_STEERED]):
            luck = partial(dice.chance, roll, name)
            loyal = 0.6 if _is_text(tool.parameters["properties"][name]) else 0.2
            if (proven := [*self._proven[name].values()]) and luck() < loyal - curious:
                ranks[position] = proven[int(luck("which") * len(proven))]
            for attempt in range(4):  # Seldom send again what was refused, unless it was read.
                text = repr(value := make().get(name))
                is_bad = (name, text) in self._failed and text not in self._proven[name]
                is_bad = is_bad and isinstance(value, str | int) and value not in values.named(name)
                doubt = 0.9 if is_bad else curious * ((tool.name, name, text) in self._tried)
                if luck(attempt) >= doubt:
                    break
                ranks[position] = 2 + int(luck(attempt, "other") * 250)
        ranks[: min(len(names), _STEERED)] = map(dice.steered, ranks[: min(len(names), _STEERED)])
        arguments = make()
        sent = [(name, repr(arguments.get(name)), ranks[n]) for n, name in enumerate(names)]
        self._unheard[f"drawn{len(self.rolls)}"] = sent
        self._tried.update((tool.name, name, value) for name, value, _ in sent)
        return arguments


def _is_text(schema: Any) -> bool:
    return isinstance(schema, Mapping) and schema.get("type") == "string" and "enum" not in schema
