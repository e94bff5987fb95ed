"""A report of a session and its subagents: the loop's own fold, with notes taken on the way."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from attrs import Factory, asdict, define, frozen

from effectagent import Reader
from effectagent.coding.cli import calls
from effectagent.coding.cli.output import line
from effectagent.domain import Item, Record, StoreError, ToolCall, ToolResult, Usage, View, log
from effectagent.kernel import Do, effect, service
from effectagent.rules import Limits, carry, estimate, text_of
from effectagent.services import Store

_store = service(Store)
_LONGEST_TEXT = 10_000  # Characters of each text.


@frozen
class Step:
    tokens: int  # The size of the request: as the provider counted it, else as estimated.
    trigger: int | None  # None when compaction is off.
    window: int
    usage: Usage


class Excerpt(NamedTuple):
    """A message as the model last saw it."""

    id: str
    speaker: str
    text: str


@frozen
class Kept:
    """What stayed in the context after a summary, beside the summary itself."""

    messages: int  # Verbatim: the active request and the tail.
    said: int  # Earlier messages of the user, of which...
    clipped: int  # ...so many lost their middle.
    instructions: int
    notes: int  # Tokens of working notes.
    unsaid: int  # Earlier messages of the user that had no room.
    unloaded: int  # Sets of instructions that had no room.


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
class Action:
    id: str  # Of the entry, by which a rewind names it.
    kind: Literal["prompt", "remark", "done", "failed", "denied", "unfinished"]
    title: str
    arguments: str = ""
    diff: str = ""
    output: str = ""


@define
class Report:
    """One session over all its runs. The counts are its own, without its subagents'."""

    view: View
    steps: list[Step] = Factory(list)
    edits: list[Edit] = Factory(list)
    actions: list[Action] = Factory(list)
    subagents: list[Report] = Factory(list)
    priced: float = 0  # Dollars, for those calls whose price is known.
    _spent: Usage = Usage()  # On the compaction that is under way.

    @property
    def model(self) -> str | None:
        """None for a remote agent."""
        profile = self.view.profile
        return None if profile.remote else "workflow" if profile.program else profile.model

    @property
    def sessions(self) -> list[Report]:
        """This one and all below it."""
        return [self, *(each for child in self.subagents for each in child.sessions)]

    @property
    def total(self) -> Usage:
        return sum((child.total for child in self.subagents), self.view.spent)

    def edits_of(self, kind: str) -> list[Edit]:
        return [edit for edit in self.edits if edit.kind == kind]

    def take(self, record: Record, after: View) -> None:
        before, self.view, actions = self.view, after, self.actions

        def edit(kind: Any, reason: str, ids: Iterable[str], *more: Any) -> None:
            sizes = before.tokens, after.tokens
            self.edits.append(Edit(kind, len(self.steps), reason, *sizes, tuple(ids), *more))

        match record.entry:
            case log.Prompted(message):
                if answer := before.answer:  # Only the latest has a section of its own.
                    actions.append(Action(before.history[-1].id, "remark", line(answer, 300)))
                actions.append(Action(record.id, "prompt", line(message.text, 300)))
            case log.Replied(reply):
                if reply.message.calls and reply.message.text.strip():
                    actions.append(Action(record.id, "remark", line(reply.message.text, 300)))
                usage, profile = reply.usage, before.profile
                compacts = profile.compaction.config and not profile.remote
                size = usage.total - usage.output or before.tokens
                limit = Limits(before).trigger if compacts else None
                self.steps.append(Step(size, limit, before.window, usage))
                self.priced += usage.cost or 0
            case log.Returned(key, result):
                made = (each.call for each in before.calls if each.key == key)
                call = next(made, ToolCall("", result.name))
                actions.append(_called(record.id, call, result))
            case log.Spent(usage):
                self.priced += usage.cost or 0
                self._spent += usage
            case log.Marked():
                self._spent = Usage()
            case log.Hidden(ids):
                edit("prune", Limits(before).reason, ids)
            case log.Summarized():
                kept = {item.id for item in after.history}
                gone = tuple(_excerpt(item) for item in before.history if item.id not in kept)
                about = after.summary, gone, _kept(before, after, kept), self._spent
                edit("compaction", Limits(before).reason, (each.id for each in gone), *about)
            case log.Rewound():
                edit("rewind", "manual", sorted(after.rewound - before.rewound))


@effect
def collect(session: str) -> Do[Report, StoreError]:
    """Read the logs of `session` and of every session below it."""
    reports: dict[str | None, Report] = {}
    for info in (yield from _store.sessions((yield from _store.find(session)).root)):
        if info.id != session and info.parent not in reports:  # Parents come first.
            continue
        report, reader = Report(View(info)), Reader(info)
        while moments := (yield from reader.read()):
            for moment in moments:
                report.take(moment.record, moment.after)
        report.actions += [_called("", c.call, None) for c in report.view.calls if not c.result]
        reports[info.id] = report
        if info.id != session and report.view.source.session:  # Else it is a command's.
            reports[info.parent].subagents.append(report)
    return reports[session]


def _kept(before: View, after: View, ids: set[str]) -> Kept:
    opening, notes = carry(before, ids), estimate(after.carried.notes.text)
    carried, said, whole = opening.carried, len(opening.shown), len(opening.instructions)
    clipped = sum(each.is_clipped for each in opening.shown)
    unsaid = carried.unsaid + len(carried.said) - said
    unloaded = sum(each.id not in ids for each in carried.loaded) - whole
    return Kept(len(after.history) - 1, said, clipped, whole, notes, unsaid, unloaded)


def _excerpt(item: Item) -> Excerpt:
    speaker = "agent" if item.is_reply else "user" if item.position else "earlier summary"
    if isinstance(message := item.message, ToolResult):
        speaker = f"{message.name} {'error' if message.is_error else 'result'}"
    return Excerpt(item.id, speaker, calls.shortened(text_of(message), _LONGEST_TEXT))


def _called(id: str, call: ToolCall, result: ToolResult | None) -> Action:
    diff = "\n".join(calls.stated(call) or ())
    arguments = map(": ".join, calls.arguments_of(call, beside_diff=bool(diff)).items())
    whole = "\n".join(arguments), diff, result.text if result else ""
    texts = calls.describe(call), *(calls.shortened(text, _LONGEST_TEXT) for text in whole)
    if result is None or not result.is_error:
        return Action(id, "done" if result else "unfinished", *texts)
    return Action(id, "denied" if calls.is_denial(result) else "failed", *texts)


def cache_share(usage: Usage) -> float | None:
    """How much of the input was read from a cache."""
    sent = usage.total - usage.output
    return usage.cache_read / sent if sent else None


def to_data(report: Report) -> dict[str, Any]:
    """The report as JSON values. What an edit removed is given by entry id."""
    view = report.view
    return {
        "session": view.info.id,
        **{key: getattr(view.info, key) for key in ("parent", "title", "created", "updated")},
        "agent": view.profile.name,
        "model": report.model,
        "status": view.status,
        "text": view.answer or "",
        "error": view.failure and view.failure.message,
        "steps": len(report.steps),
        "prunes": len(report.edits_of("prune")),
        "compactions": len(report.edits_of("compaction")),
        "usage": asdict(report.total),
        "ownUsage": asdict(view.spent),
        "cacheShare": cache_share(report.total),
        "context": [{"step": n, **asdict(step)} for n, step in enumerate(report.steps, 1)],
        "edits": [asdict(e, filter=lambda key, _: key.name != "replaced") for e in report.edits],
        "subagents": [to_data(child) for child in report.subagents],
    }
