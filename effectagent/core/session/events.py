"""The one source of lasting events: each follows from one record of the log.

So a listener in the running process and a reader of the store hear the same events.
"""

from collections.abc import Iterator
from typing import Any

from attrs import evolve

from effectagent.core.run.progress import answer_of
from effectagent.core.run.replies import warning_for
from effectagent.core.session.limits import Limits
from effectagent.domain import (
    Answer,
    AssistantMessage,
    Compacted,
    DraftRejected,
    Event,
    InvalidOutput,
    JobFinished,
    JobStarted,
    Pruned,
    QuestionAsked,
    Record,
    RunEnded,
    RunError,
    RunPaused,
    SessionRewound,
    StateChanged,
    StepFinished,
    TextDelta,
    ToolFinished,
    ToolResult,
    ToolStarted,
    View,
    Warned,
    log,
)


def events_of(before: View, record: Record, after: View) -> Iterator[Event]:
    """The events of a record, given the views on either side of it."""
    events = _events_of(before, record, after)
    return _held(events) if after.profile.hold_text else events


def _held(events: Iterator[Event]) -> Iterator[Event]:
    for event in events:
        match event:
            case StepFinished(reply=reply):
                calls = AssistantMessage("", reply.message.calls)
                event = evolve(event, reply=evolve(reply, message=calls, reason=""))
            case RunEnded(answer=Answer(text=text)) if not event.source.depth:
                yield TextDelta(event.source, text, position=event.position)
            case RunEnded(error=RunError() as error):
                event = evolve(event, error=without_text(error))
            case DraftRejected():  # A reason may quote the text, and so may a warning.
                event = evolve(event, reason="")
            case Warned():
                event = evolve(event, message="a reply was cut short, or could not be read")
        yield event


def without_text(error: RunError) -> RunError:
    """The failure, less whatever it quotes of the model."""
    blank: Any = {"text": "", "message": "the run gave no answer that passed its checks"}
    return evolve(error, **blank) if hasattr(error, "text") else error


def _events_of(before: View, record: Record, after: View) -> Iterator[Event]:
    entry, source, at = record.entry, after.source, after.length
    match entry:
        case log.Replied(reply=reply):
            yield StepFinished(source, reply, after.draft is not None, position=at)
            if entry.starts and reply.message.calls:
                yield ToolStarted(source, reply.message.calls[0], position=at)
            odd = reply.finish != "stop" or reply.reason
            asks_again = after.progress.silences and reply.finish != "refusal"
            if odd and (after.answer is not None or after.draft is not None or asks_again):
                yield Warned(source, warning_for(reply), position=at)
        case log.Called(call=call) if entry.started or not entry.by:
            yield ToolStarted(source, call, position=at)
        case log.Returned(key=key, result=result) if ended := before.turn.call(key):
            yield ToolFinished(source, ended.call, result, position=at)
        case log.Started(key=key) if begun := before.turn.call(key):
            # One that was given a value is only going on.
            resumed = any(given.question.schema is not None for given in begun.answers)
            if not (begun.started or resumed or before.profile.program):
                yield ToolStarted(source, begun.call, position=at)
        case log.Asked(question=asked) if (waits := after.turn.call(asked.key)) and waits.question:
            yield QuestionAsked(source, waits.question, position=at)
        case log.Spawned():
            yield JobStarted(source, entry.id, entry.description, entry.agent, position=at)
        case log.Reaped(key=key, status=status, detail=detail):
            for job in before.jobs:
                if job.key == key:
                    yield JobFinished(source, job.id, job.description, status, detail, position=at)
        case log.Changed(name=name, patch=patch) if patch and after.changed.get(name) == at:
            yield StateChanged(source, name, patch, position=at)
        case log.Nudged(text=text) if before.draft is not None:
            yield DraftRejected(source, text, position=at)
        case log.Suspended():
            yield RunPaused(source, after.turn.paused, position=at)
        case log.Hidden() if before.failure is None:  # Otherwise the provider rejected them.
            yield pruned(before, after)
        case log.Shed(count=count, message=said):
            yield Warned(
                source, f"the {count} oldest picture(s) were left out: {said}", position=at
            )
        case log.Refused(window=window, silent=True):
            problem = f"the server read only {window:,} tokens of the request, and cut the rest"
            yield Warned(source, f"{problem}: that is now the window", position=at)
        case log.Summarized():
            reason = Limits(before).reason
            yield Compacted(source, reason, before.tokens, after.tokens, position=at)
        case log.Rewound(to=to):
            yield SessionRewound(source, to, position=at)
            return  # An answer that is back in force is no new end.
        case log.Ended(error=error):
            if before.draft is not None and isinstance(error, InvalidOutput):
                yield DraftRejected(source, error.message, position=at)
            yield RunEnded(source, error=error, position=at)
    if before.answer is None and after.answer is not None:
        yield RunEnded(source, answer_of(after), position=at)


def pruned(before: View, after: View) -> Pruned:
    """Give what `Compaction.prune` returns, from the views on either side of its work."""
    pairs = zip(before.history, after.history, strict=False)
    count = sum(
        old.shown != new.shown and isinstance(old.message, ToolResult) for old, new in pairs
    )
    reason = Limits(before).reason
    return Pruned(before.source, reason, before.tokens, after.tokens, count, position=after.length)
