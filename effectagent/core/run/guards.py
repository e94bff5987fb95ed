"""The guarantees that must hold after every layer has had its say.

Each guard stands next to the provider of its service, inside all hooks and interceptors, and stays
when the provider is replaced. On the loop's own, unchanged calls it only checks who made them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attrs import fields

from effectagent.core.run import guarantees
from effectagent.core.run.calls import judge_rewritten
from effectagent.core.run.containment import masked
from effectagent.core.session.sessions import records_of
from effectagent.domain import (
    GuaranteeBroken,
    ModelRequest,
    Paused,
    Question,
    Record,
    Reply,
    RunError,
    StoreError,
    ToolCall,
    ToolError,
    View,
)
from effectagent.domain.errors import BadCompaction
from effectagent.domain.history import Messages
from effectagent.domain.log import Entry, Hidden, Sound, Summarized
from effectagent.kernel import Do, Effect, Interpreter, fail
from effectagent.kernel.interpreter import guard, screen
from effectagent.services import Model, Sessions, Store, ToolContext, ToolOutput, Tools


def _valid_request(inner: Model, request: ModelRequest) -> Effect[Reply, RunError]:
    rewritten = request.source.session and not isinstance(request.messages, Messages)
    if rewritten and (problem := guarantees.request_problem(request.messages)):
        return fail(GuaranteeBroken(*guarantees.invalid_request(problem)))
    return inner.complete(request)


def _allowed_call(
    inner: Tools, call: ToolCall, context: ToolContext
) -> Effect[ToolOutput, ToolError | RunError] | Do[ToolOutput, ToolError | RunError]:
    # The loop has judged the call that is open under this key, and no other.
    if (judged := context.view.turn.call(context.key)) and judged.call is call:
        return inner.run(call, context)
    return _judged_call(inner, call, context)


def _judged_call(
    inner: Tools, call: ToolCall, context: ToolContext
) -> Do[ToolOutput, ToolError | RunError]:
    objection = (yield from judge_rewritten(call, context)) if context.view.calls else None
    if isinstance(objection, Question):
        return (yield from fail(Paused("", (objection,))))
    if objection:
        return (yield from fail(objection))
    return (yield from masked(inner.run(call, context)))


def _masked_call(
    inner: Tools, call: ToolCall, context: ToolContext
) -> Do[ToolOutput, ToolError | RunError]:
    return masked(inner.run(call, context))


def _sound_entries(
    inner: Sessions, session: str, entries: Mapping[str, Entry]
) -> Effect[View, RunError] | Do[View, RunError]:
    if isinstance(entries, Sound):
        return inner.append(session, entries)
    return _checked_append(inner, session, entries)


def _checked_append(
    inner: Sessions, session: str, entries: Mapping[str, Entry]
) -> Do[View, RunError]:
    if not isinstance(entries, Mapping):
        raise TypeError(f"append takes entries by id, as {{'note-1': entry}}, not {entries!r:.60}")
    if problem := guarantees.unstorable(entries):
        return (yield from fail(StoreError(problem)))
    if any(map(guarantees.touches_conversation, entries.values())):
        view = yield from inner.view(session)
        yield from check_conversation(view, (yield from records_of(entries, 0)))
    return (yield from inner.append(session, entries))


def _current_snapshot(inner: Store, session: str) -> Do[View | None, StoreError]:
    """A user's store may give back a view that an earlier version pickled. That one is rebuilt."""
    view = yield from inner.load(session)
    return view if all(hasattr(view, field.name) for field in fields(View)) else None


def check_conversation(view: View, records: Sequence[Record]) -> Do[None, GuaranteeBroken]:
    """Fail if appending these records would break a guarantee."""
    known = {item.id for item in (*view.history, *view.turn.waiting, view.turn.reply) if item}
    if broken := guarantees.broken_by(view, [r for r in records if r.id not in known]):
        edits = any(isinstance(record.entry, Hidden | Summarized) for record in records)
        yield from fail((BadCompaction if edits else GuaranteeBroken)(*broken))


GUARDS = Interpreter(
    guard(Model.complete, _valid_request),
    guard(Tools.run, _allowed_call),
    screen(Tools.run, _masked_call),
    guard(Store.load, _current_snapshot),
    guard(Sessions.append, _sound_entries),
)
