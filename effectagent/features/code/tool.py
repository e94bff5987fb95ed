"""`run_code`. The loop settles a program's calls, so they are ordinary calls of its session.

After a pause or a crash the program runs again from its top, and the log answers what it had done.
"""

import builtins
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from contextlib import closing, suppress
from functools import cache, partial
from json import loads
from keyword import iskeyword
from typing import TYPE_CHECKING, Any

from attrs import evolve
from msgspec import MsgspecError, json
from returns.result import Success

from effectagent import ToolContext, tool
from effectagent.domain import Record, RunError, StoreError, ToolCall, ToolSpec, View
from effectagent.domain.log import Answered, Began, Called, Returned, Unknown
from effectagent.features.agent_code import FUNCTIONS
from effectagent.features.code import INNER
from effectagent.features.function_tools.reading import result_hint
from effectagent.features.function_tools.schema import by_msgspec
from effectagent.features.function_tools.values import for_model
from effectagent.kernel import Clock, Do, around, blocking, effect, locally, service, sleep, succeed
from effectagent.rules import call_tools, edited, head_and_tail
from effectagent.services import Catalog, Mcp, Sessions, Shortlist, Store, Tool, ToolOutput

if TYPE_CHECKING:
    from effectagent.features.code.sandbox import Sandbox

_DESCRIPTION = """\
Run a Python program that calls your tools. Use it for many calls, or to pick from large results: \
you see only what it prints, and its last expression. Each tool is already defined as an async \
function that takes keywords, returns a value (dicts and lists, not JSON text) and raises if it \
fails. Use await at the top level, as in `for n in ids: print((await tool(id=n))['name'])`, and \
asyncio.gather (with no options) to make calls together. Variables do NOT last from one program to \
the next. It has no files, network or environment, and few modules: asyncio, json, re, math, \
datetime, collections, itertools. The functions:"""
_CHANGED = "The program was taken up again, but did not make the same calls as before."
_DENIED = "Permission denied"
_PAGE, _LISTED = 200, 600  # Records at a time, and tokens of a list of calls.
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST = 4
_store = service(Store)


class _Run:
    def __init__(self, context: ToolContext, tools: Mapping[str, Tool], after: int) -> None:
        self._context, self._tools, self._view = context, tools, context.view
        self._gives_text = cache(lambda name: _hint(tools.get(name)) is str)
        self._position, self._count, self._is_overtaken = after, 0, False
        self._stored: dict[str, ToolCall] = {}
        self._results: dict[str, tuple[Returned, float]] = {}
        self.ran: list[tuple[str, str]] = []  # The tool, and a line on the call.
        self.notes: list[str] = []

    @effect
    def drive(self, box: "Sandbox") -> Do[str, RunError]:
        """Say why the program may not go on, unless it has come to its end."""
        outcomes, slept = dict[int, Any](), 0.0
        while True:
            wanted = yield from blocking(partial(box.advance, outcomes))
            if slept != (slept := box.slept):  # In a second run, that time has passed already.
                yield from sleep(max(box.now - (yield from service(Clock).now()), 0))
            calls = dict(self._call(*each) for each in wanted.values())
            yield from self.read(calls.keys())
            if any(self._stored.get(key, call) != call for key, call in calls.items()):
                return _CHANGED
            if not calls:
                return _CHANGED if self._stored else ""
            if self._is_overtaken and not calls.keys() <= self._stored.keys():
                return "The program was stopped, since the user sent a new message."
            if missing := {key: call for key, call in calls.items() if key not in self._results}:
                self._view = yield from call_tools(self._context, missing)
                yield from self.read(calls.keys())
            if not self._results.keys() >= calls.keys():  # A rewind took some of them back.
                return _CHANGED
            outcomes = {}
            for id, key in zip(wanted, calls, strict=True):
                call, (entry, time) = self._stored.pop(key), self._results.pop(key)
                outcomes[id], box.now = (yield from self._outcome(call, entry)), max(box.now, time)

    def _outcome(self, call: ToolCall, entry: Returned) -> Do[dict[str, Any]]:
        """What the call gives or raises. Any value but a `str` or None was stored as JSON."""
        text, is_text = entry.result.text, entry.is_text or self._gives_text(call.name)
        if entry.result.is_error:
            kind = PermissionError if text.startswith(_DENIED) else RuntimeError
            return {"exception": kind(f"{call.name}: {text}")}
        if (known := self._tools.get(call.name)) and known.spec.delegates:
            text, is_text = text.rpartition("\n\n[task_id: ")[0] or text, True
            code = (yield FUNCTIONS).subagents.get(json.decode(call.arguments).get("agent"))
            if code and code.parse and isinstance(found := code.parse(text), Success):
                text, is_text = for_model(found.unwrap())[0], False
        read: Any = loads if known and known.function else json.decode  # Ours may hold a NaN.
        with suppress(MsgspecError, ValueError, RecursionError):  # An MCP tool may give either.
            return {"return_value": text if is_text else read(text)}
        if text and _hint(known) not in (Any, str | None):  # A layer has put words in its place.
            return {"exception": RuntimeError(f"{call.name} gave no value, but: {text}")}
        return {"return_value": text or None}

    def _call(self, name: str, arguments: str) -> tuple[str, ToolCall]:
        # The seventh call of "3.1" is "3.100007": to all who read keys, one more of that reply.
        self._count += 1
        key = f"{self._context.key}{self._count:05}"
        return key, ToolCall(INNER + key, name, arguments)

    def read(self, keys: Set[str]) -> Do[None, StoreError]:
        """Read on until these calls have results. With no keys, read to the end."""
        while self._position < self._view.length and not (keys and keys <= self._results.keys()):
            after = self._position
            self._take(after, (yield from _store.read(self._view.info.id, after, _PAGE)))

    def overhear(self, inner: Store, session: str, records: Any, after: int, claim: Any) -> Any:
        """A hook around `Store.append`, so that what was just stored need not be read back."""
        stored = yield inner.append(session, records, after, claim)
        if session == self._view.info.id and after <= self._position:
            self._take(after, stored)
        return stored

    def _take(self, after: int, records: list[Record]) -> None:
        for record in records[self._position - after :]:
            self._position += 1
            self._note(record)

    def _note(self, record: Record) -> None:
        match entry := record.entry:
            case Called(by=self._context.key):
                self._stored[entry.key] = entry.call
            case Returned() if call := self._stored.get(entry.key):
                self._results[entry.key] = entry, record.time
                failed = " (failed)" * entry.result.is_error
                if not (failed and entry.result.text.startswith(_DENIED)):
                    self.ran.append((call.name, f"{record.id}: {_shown(call)}{failed}"))
            case Unknown("code", {"note": note}):  # From a hook, which must leave the value alone.
                self.notes.append(note)
            case Began() if any(record.id.endswith(each.id) for each in self._view.turn.waiting):
                self._is_overtaken = True  # By a new prompt. Only what was approved still runs.
            case Answered() if call := self._stored.get(entry.key):
                if new := edited(call, entry.decision):
                    self.notes.append(f"[The call {_shown(call)} was changed to {_shown(new)}]")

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
    # In a second run, the mark of the first stands. It has the time, and the calls come after it.
    yield from service(Sessions).append(view.info.id, {id: Unknown("code", {"after": view.length})})
    mark: Any = yield from _store.get(view.info.id, id)
    tools = yield from _known(view)
    # Even a tool that this agent lacks has its name, so that the loop can say why not.
    specs = _named([*(each.spec for each in tools.values()), *view.briefing.tools])
    for _ in range(2):  # A signal that is meant for our whole group of processes kills Monty too.
        context = evolve(context, view=(yield from service(Sessions).view(view.info.id)))
        run = _Run(context, tools, mark.entry.data["after"])
        with closing(Sandbox(code, specs, mark.time, f"{mark.time} {context.key}")) as box:
            try:
                problem = yield from locally(run.drive(box), around(Store.append)(run.overhear))
            except Stopped as stopped:
                problem = str(stopped)
        if not box.has_died:
            break
    yield from run.read(set())
    parts = ["".join(box.printed).rstrip("\n"), head_and_tail("\n".join(run.notes), _LISTED)]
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
def listing_functions(inner: Shortlist, view: View, offered: Any, window: int) -> Do[Any, Any]:
    """The description ends in the signatures of the tools that are sent with it."""
    sent = list((yield from inner.choose(view, offered, window)))
    for at in [at for at, spec in enumerate(sent) if spec.nests and spec.name == _SPEC.name]:
        tools, text = (yield from _known(view)), sent[at].description
        for name, spec in _named(sent).items():
            text += f"\n{name}({_fields(spec.parameters, 0)}) -> {_gives(tools.get(spec.name))}"
        sent[at] = evolve(sent[at], description=text)
    return sent


def _named(specs: Iterable[ToolSpec]) -> dict[str, ToolSpec]:
    """By their names in Python. Sorting lets `a_b` keep its name from `a-b`."""
    usable = {each.name: each for each in specs if not (each.hosted or each.nests)}
    names = {name.replace("-", "_"): usable[name] for name in sorted(usable)}
    return {n + "_" * (iskeyword(n) or hasattr(builtins, n)): spec for n, spec in names.items()}


def _hint(tool: Tool | None) -> Any:
    if tool and tool.function and not tool.spec.delegates:  # A subagent may have an `output`.
        return str if (hint := result_hint(tool.function)) is ToolOutput else hint
    return Any


def _gives(tool: Tool | None) -> str:
    with suppress(TypeError, NameError):
        if plain := by_msgspec(hint := _hint(tool)):
            return _type(plain[0])
        from effectagent.features.function_tools.adapted import result_schema

        return _type(result_schema(hint))
    return "Any"


def _fields(schema: Mapping[str, Any], depth: int) -> str:
    required, optional = schema.get("required") or (), "" if depth else " = ..."
    return ", ".join(
        f"{repr(name) if depth else name}: {_type(part, depth)}{optional * (name not in required)}"
        for name, part in (schema.get("properties") or {}).items()
    )


def _type(schema: Any, depth: int = 0) -> str:
    if not isinstance(schema, Mapping) or depth > _DEEPEST:
        return "Any"
    kind, depth = schema.get("type"), depth + 1
    if values := schema.get("enum"):
        return " | ".join(map(repr, values))
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_type(each, depth) for each in choices)
    if isinstance(kind, list):
        return " | ".join(_type({**schema, "type": each}, depth) for each in kind)
    if kind == "array":
        return f"list[{_type(schema.get('items'), depth)}]"
    if kind == "object":
        return f"{{{_fields(schema, depth)}}}" if schema.get("properties") else "dict"
    return _TYPES.get(str(kind), "Any")
