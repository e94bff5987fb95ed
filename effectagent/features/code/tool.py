"""`run_code`. The loop settles a program's calls, so they are ordinary calls of its session.

After a pause or a crash the program runs again from its top, and the log answers what it had done.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from attrs import evolve, frozen

from effectagent import ToolContext, tool
from effectagent.domain import Record, RunError, StoreError, ToolCall, ToolResult, ToolSpec, View
from effectagent.domain.log import Answered, Called, Own, Returned
from effectagent.features.code import INNER, functions
from effectagent.kernel import Clock, Do, around, blocking, service, sleep, succeed
from effectagent.rules import call_tools, edited, head_and_tail
from effectagent.services import Catalog, Mcp, Sessions, Shortlist, Store, Tool, ToolOutput

if TYPE_CHECKING:
    from effectagent.features.code.sandbox import Sandbox

_DESCRIPTION = """\
Run a Python program that calls your tools. Use it for many calls, or to pick from large results: \
you see only what it prints, and its last expression. Each tool is already defined as an async \
function that takes keywords, returns a value (dicts and lists, not JSON text) and raises if it \
fails. Use await at the top level, as in `for n in ids: print((await tool(id=n))['name'])`, and \
asyncio.gather to make calls together. Variables do NOT last from one program to the next. It has \
no files, network or environment, and few modules: asyncio, json, re, math, datetime, \
collections, itertools. The functions:"""
_CHANGED = "The program was taken up again, but did not make the same calls as before."
_PAGE, _LISTED = 200, 600  # Records at a time, and tokens of a list of calls.
_store = service(Store)


@frozen
class Launched(Own):
    """A program has begun. Its record has the time, and its calls come after this position."""

    after: int


class _Run:
    def __init__(self, context: ToolContext, tools: Mapping[str, Tool], after: int) -> None:
        self._context, self._tools, self._view = context, tools, context.view
        self._schema = cache(lambda name: functions.result_schema(tools.get(name)))
        self._position, self._count = after, 0
        self._stored: dict[str, ToolCall] = {}
        self._results: dict[str, tuple[ToolResult, float]] = {}
        self.ran: list[tuple[str, str]] = []  # The tool, and a line on the call.
        self.edits: list[str] = []

    def drive(self, box: Sandbox) -> Do[bool, RunError]:
        """False says that the program has left the path that its log shows."""
        outcomes, slept = dict[int, Any](), 0.0
        while True:
            wanted = yield from blocking(partial(box.advance, outcomes))
            if slept != (slept := box.slept):  # In a second run, that time has passed already.
                yield from sleep(max(box.now - (yield from service(Clock).now()), 0))
            calls = dict(self._call(*each) for each in wanted.values())
            yield from self.read(calls)
            if any(self._stored.get(key, call) != call for key, call in calls.items()):
                return False
            if not calls:
                return not self._stored
            if missing := {key: call for key, call in calls.items() if key not in self._results}:
                self._view = yield from call_tools(self._context, missing)
                yield from self.read(calls)
            if not self._results.keys() >= calls.keys():  # A rewind took some of them back.
                return False
            outcomes = {}
            for id, key in zip(wanted, calls, strict=True):
                name, (result, time) = self._stored.pop(key).name, self._results.pop(key)
                delegates = name in self._tools and self._tools[name].spec.delegates
                outcomes[id] = functions.outcome(result, self._schema(name), delegates)
                box.now = max(box.now, time)

    def _call(self, name: str, arguments: str) -> tuple[str, ToolCall]:
        # The seventh call of "3.1" is "3.100007": to all who read keys, one more of that reply.
        self._count += 1
        key = f"{self._context.key}{self._count:05}"
        return key, ToolCall(INNER + key, name, arguments)

    def read(self, keys: Mapping[str, object]) -> Do[None, StoreError]:
        """Read on until these calls have results. With no keys, read to the end."""
        while self._position < self._view.length:
            if keys and self._results.keys() >= keys.keys():
                return
            for record in (yield from _store.read(self._view.info.id, self._position, _PAGE)):
                self._position += 1
                self._note(record)

    def _note(self, record: Record) -> None:
        match record.entry:
            case Called(key=key, call=made, by=self._context.key):
                self._stored[key] = made
            case Returned(key=key, result=result) if call := self._stored.get(key):
                self._results[key] = result, record.time
                failed = " (failed)" * result.is_error
                self.ran.append((call.name, f"{record.id}: {_shown(call)}{failed}"))
            case Answered(key=key, decision=decision) if call := self._stored.get(key):
                if new := edited(call, decision):
                    self.edits.append(f"[The call {_shown(call)} was changed to {_shown(new)}]")

    def account(self) -> str:
        if not self.ran:
            return "No call had run."
        counts = Counter(name for name, _ in self.ran)
        lines = head_and_tail("\n".join(line for _, line in self.ran), _LISTED)
        sums = ", ".join(f"{count:,} of {name}" for name, count in counts.items())
        return f"These calls had already run ({sums}). recall(id=...) gives a result:\n{lines}"


def _shown(call: ToolCall) -> str:
    return f"{call.name} {call.arguments:.200}"


def _known(view: View) -> Do[dict[str, Tool]]:
    own = yield from service(Catalog).tools()
    mine = {name: own.get(f"{view.profile.name}/{name}", each) for name, each in own.items()}
    return {**(yield from service(Mcp).tools()), **mine}


@tool(name="run_code", description=_DESCRIPTION, repeatable=True, concurrent=False)
def _run_code(context: ToolContext, code: str) -> Do[ToolOutput, RunError]:
    from effectagent.features.code.sandbox import Sandbox, Stopped

    view, id = context.view, f"launched{context.key}"
    yield from service(Sessions).append(view.info.id, {id: Launched(view.length)})
    mark = yield from _store.get(view.info.id, id)  # In a second run, it is that of the first.
    assert mark and isinstance(mark.entry, Launched)
    tools = yield from _known(view)
    # Even a tool that this agent lacks has its name, so that the loop can say why not.
    specs = functions.named([*(each.spec for each in tools.values()), *view.briefing.tools])
    run = _Run(context, tools, mark.entry.after)
    box = Sandbox(code, specs, mark.time, f"{mark.time} {context.key}")
    try:
        problem = "" if (yield from run.drive(box)) else _CHANGED
    except Stopped as stopped:
        problem = str(stopped)
    finally:
        box.close()
    yield from run.read({})
    parts = ["".join(box.printed).rstrip("\n"), head_and_tail("\n".join(run.edits), _LISTED)]
    parts += [head_and_tail(problem, _LISTED), run.account()] if problem else []
    text = "\n".join(filter(None, parts)) or "The program ended, and printed nothing."
    return ToolOutput(text, is_error=bool(problem))


_SPEC = evolve(_run_code.spec, nests=True)
run_code = evolve(  # It needs an extra, so no wildcard turns it on.
    _run_code,
    spec=_SPEC,
    offer=lambda profile, _: succeed(_SPEC if _SPEC.name in profile.tools else None),
)


@around(Shortlist.choose)
def listing_functions(
    inner: Shortlist, view: View, offered: Sequence[ToolSpec], window: int
) -> Do[Sequence[ToolSpec], StoreError]:
    """The description ends in the signatures of the tools that are sent with it."""
    sent = list((yield from inner.choose(view, offered, window)))
    for at in [at for at, spec in enumerate(sent) if spec.nests and spec.name == _SPEC.name]:
        tools, given = (yield from _known(view)), functions.named(sent).items()
        lines = [functions.signature(name, spec, tools.get(spec.name)) for name, spec in given]
        sent[at] = evolve(sent[at], description="\n".join([sent[at].description, *lines]))
    return sent
