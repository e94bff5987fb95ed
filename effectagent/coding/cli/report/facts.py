"""A report is the loop's own fold of the logs, with notes taken along the way."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from attrs import asdict, frozen

from effectagent import Reader
from effectagent.coding.cli import changes
from effectagent.coding.cli.display import describe, is_denial
from effectagent.coding.cli.output import line
from effectagent.domain import (
    Item,
    Record,
    SessionInfo,
    StoreError,
    ToolCall,
    ToolResult,
    Usage,
    View,
    log,
)
from effectagent.kernel import Do, effect, service
from effectagent.rules import Limits, carry, estimate, text_of
from effectagent.services import Sessions, Store

_PAGE = 1000
_store = service(Store)
_LONGEST_TEXT = 10_000  # Characters of each text.


@frozen
class Step:
    tokens: int  # The size of the request: as the provider counted it, else as estimated.
    trigger: int | None  # None when compaction is off.
    window: int
    usage: Usage


@frozen
class Excerpt:
    """The start of a message, as the model last saw it."""

    id: str
    speaker: str
    text: str
    length: int  # Of the whole.


@frozen
class Kept:
    """What stayed in the context after a summary, beside the summary itself."""

    messages: int  # Verbatim: the active request and the tail.
    said: int  # Earlier messages of the user, of which...
    clipped: int  # ...so many lost their middle.
    instructions: int
    notes: int  # Tokens of working notes.
    unsaid: int = 0  # Earlier messages of the user that had no room.
    unloaded: int = 0  # Sets of instructions that had no room.


@frozen
class Edit:
    kind: Literal["prune", "compaction", "rewind"]
    step: int  # How many steps came before it.
    reason: str  # As in `Compacted`.
    before: int
    after: int
    ids: tuple[str, ...]  # Of the entries that it hid, replaced or took back.
    summary: str = ""
    replaced: tuple[Excerpt, ...] = ()
    kept: Kept | None = None
    usage: Usage = Usage()  # Of the model calls that it took.


@frozen
class Report:
    """One session over all its runs. The counts are its own, without its subagents'."""

    info: SessionInfo
    agent: str
    model: str | None  # None for a remote agent, and "workflow" for a workflow.
    status: str
    text: str
    error: str | None
    usage: Usage
    priced: float  # Dollars, for those calls whose price is known.
    steps: tuple[Step, ...]
    edits: tuple[Edit, ...]
    subagents: tuple[Report, ...]
    actions: tuple[Action, ...] = ()
    rewound: frozenset[str] = frozenset()  # The ids of the entries that were taken back.

    def tree(self, depth: int = 0) -> Iterator[tuple[int, Report]]:
        """This session and all below it, each with its depth."""
        yield depth, self
        for child in self.subagents:
            yield from child.tree(depth + 1)

    @property
    def total(self) -> Usage:
        return sum((child.total for child in self.subagents), self.usage)

    @property
    def prunes(self) -> list[Edit]:
        return [edit for edit in self.edits if edit.kind == "prune"]

    @property
    def compactions(self) -> list[Edit]:
        return [edit for edit in self.edits if edit.kind == "compaction"]


def cache_share(usage: Usage) -> float | None:
    """How much of the input was read from a cache."""
    sent = usage.total - usage.output
    return usage.cache_read / sent if sent else None


@effect
def collect(session: str) -> Do[Report, StoreError]:
    """Read the logs of `session` and of every session below it."""
    info = yield from _store.find(session)
    below: dict[str | None, list[SessionInfo]] = {}
    for other in (yield from _store.sessions(info.root)):
        if (yield from service(Sessions).view(other.id)).source.session:  # Else it is a command's.
            below.setdefault(other.parent, []).append(other)
    return (yield from _collect(info, below))


def _collect(
    info: SessionInfo, below: Mapping[str | None, Sequence[SessionInfo]]
) -> Do[Report, StoreError]:
    view, priced, spent = View(info), 0.0, Usage()
    steps: list[Step] = []
    edits: list[Edit] = []
    actions: list[Action] = []
    reader = Reader(info)
    while moments := (yield from reader.read()):
        for moment in moments:
            record, before, view = moment.record, moment.before, moment.after
            actions += actions_of(before, record)
            match record.entry:
                case log.Replied(reply):
                    steps.append(_step(before, reply.usage))
                    priced += reply.usage.cost or 0
                case log.Spent(usage):
                    priced += usage.cost or 0
                    spent += usage
                case log.Marked():
                    spent = Usage()
                case log.Hidden(ids):
                    sizes = before.tokens, view.tokens
                    edits.append(Edit("prune", len(steps), Limits(before).reason, *sizes, ids))
                case log.Summarized():
                    edits.append(_compaction(before, view, len(steps), spent))
                case log.Rewound():
                    sizes, ids = (
                        (before.tokens, view.tokens),
                        tuple(sorted(view.rewound - before.rewound)),
                    )
                    edits.append(Edit("rewind", len(steps), "manual", *sizes, ids))
    subagents = []
    for child in below.get(info.id, ()):
        subagents.append((yield from _collect(child, below)))
    return Report(
        info,
        view.profile.name,
        None if view.profile.remote else "workflow" if view.profile.program else view.profile.model,
        view.status,
        view.answer or "",
        None if view.failure is None else view.failure.message,
        view.spent,
        priced,
        tuple(steps),
        tuple(edits),
        tuple(subagents),
        (*actions, *unfinished(view)),
        view.rewound,
    )


def _step(view: View, usage: Usage) -> Step:
    config = None if view.profile.remote else view.profile.compaction.config
    limit = Limits(view).trigger if config else None
    return Step(usage.total - usage.output or view.tokens, limit, view.window, usage)


def _compaction(before: View, after: View, step: int, usage: Usage) -> Edit:
    kept = {item.id for item in after.history}
    gone = tuple(_excerpt(item) for item in before.history if item.id not in kept)
    ids = tuple(each.id for each in gone)
    opening, notes = carry(before, kept), estimate(after.carried.notes.text)
    carried, said, whole = opening.carried, len(opening.shown), len(opening.instructions)
    clipped = sum(each.is_clipped for each in opening.shown)
    unsaid = carried.unsaid + len(carried.said) - said
    unloaded = sum(each.id not in kept for each in carried.loaded) - whole
    return Edit(
        "compaction",
        step,
        Limits(before).reason,
        before.tokens,
        after.tokens,
        ids,
        after.summary,
        gone,
        Kept(len(after.history) - 1, said, clipped, whole, notes, unsaid, unloaded),
        usage,
    )


def _excerpt(item: Item) -> Excerpt:
    message, text = item.message, text_of(item.message)
    if isinstance(message, ToolResult):
        speaker = f"{message.name} {'error' if message.is_error else 'result'}"
    else:
        speaker = "agent" if item.is_reply else "user" if item.position else "earlier summary"
    return Excerpt(item.id, speaker, text[:_LONGEST_TEXT], len(text))


def to_data(report: Report) -> dict[str, Any]:
    """The report as JSON values. What an edit removed is given by entry id."""
    info = report.info
    return {
        "session": info.id,
        "parent": info.parent,
        "title": info.title,
        "created": info.created,
        "updated": info.updated,
        "agent": report.agent,
        "model": report.model,
        "status": report.status,
        "text": report.text,
        "error": report.error,
        "steps": len(report.steps),
        "prunes": len(report.prunes),
        "compactions": len(report.compactions),
        "usage": asdict(report.total),
        "ownUsage": asdict(report.usage),
        "cacheShare": cache_share(report.total),
        "context": [{"step": n, **asdict(step)} for n, step in enumerate(report.steps, 1)],
        "edits": [asdict(e, filter=lambda key, _: key.name != "replaced") for e in report.edits],
        "subagents": [to_data(child) for child in report.subagents],
    }


@frozen
class Action:
    id: str  # Of the entry, by which a rewind names it.
    kind: Literal["prompt", "remark", "done", "failed", "denied", "unfinished"]
    title: str
    arguments: str = ""
    diff: str = ""
    output: str = ""


def actions_of(before: View, record: Record) -> Iterator[Action]:
    match record.entry:
        case log.Prompted(message):
            if before.answer:  # Only the latest answer has a section of its own.
                yield Action(before.history[-1].id, "remark", line(before.answer, 300))
            yield Action(record.id, "prompt", line(message.text, 300))
        case log.Replied(reply) if reply.message.calls and reply.message.text.strip():
            yield Action(record.id, "remark", line(reply.message.text, 300))
        case log.Returned(key, result):
            calls = (each.call for each in before.calls if each.key == key)
            yield _called(record.id, next(calls, ToolCall("", result.name)), result)


def unfinished(view: View) -> list[Action]:
    return [_called("", each.call, None) for each in view.calls if not each.result]


def _called(id: str, call: ToolCall, result: ToolResult | None) -> Action:
    diff = "\n".join(changes.stated(call) or ())
    arguments = "\n".join(
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in json.loads(call.arguments).items()
        if not (diff and name in changes.TEXTS)
    )
    title, texts = describe(call), map(shortened, (arguments, diff, result.text if result else ""))
    if result is None or not result.is_error:
        return Action(id, "done" if result else "unfinished", title, *texts)
    return Action(id, "denied" if is_denial(result) else "failed", title, *texts)


def shortened(text: str, most: int = _LONGEST_TEXT) -> str:
    """Its start and its end, since the end is where a command says what went wrong."""
    half = most // 2
    return text if len(text) <= most else f"{text[:half]}\n[… left out …]\n{text[-half:]}"
