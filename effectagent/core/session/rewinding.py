"""Taking a session back to an earlier turn, with its files.

The plan goes in the log, then the files are restored, and last the conversation moves. So after a
kill the same rewind finishes the work, and a redo takes it back.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from attrs import evolve

from effectagent.coding.undo.planning import Nodes, Span, Trails, plan_key, spans
from effectagent.core.session.open_calls import settling
from effectagent.core.session.positions import (
    Destination,
    child_destination,
    in_force,
    prompts,
    redo_destination,
)
from effectagent.domain import Record, RunError, SessionInfo, StoreError, View
from effectagent.domain.checkpoints import Rewind, RewindError, Snapshot
from effectagent.domain.log import (
    Checkpointed,
    Configured,
    Entry,
    Replied,
    Restoring,
    Rewound,
    Sound,
)
from effectagent.kernel import Do, Effect, MissingService, blocking, effect, fail, service, shield
from effectagent.services import Background, Sessions, Store, holding
from effectagent.services.checkpoints import Checkpoints

_NAMED = 20
_NO_LAYER = "these turns have checkpoints: add the `checkpoints()` layer, or keep the files"
_DOUBTFUL = "what replaced an ignored path or changed while a background command ran"
_sessions, _store, _checkpoints = service(Sessions), service(Store), service(Checkpoints)


def rewind(
    session: str, turn: int | None = None, *, keep_files: bool = False, force: bool = False
) -> Effect[Rewind, RunError]:
    @effect
    def work() -> Do[Rewind, RunError]:
        view, records = yield from _whole(session)
        position, prompt = yield from _before(records, turn)
        to = Destination(position, len(records) if keep_files else position)
        return evolve((yield from _go(view, records, to, force, redo=False)), prompt=prompt)

    return holding(_sessions, session, work())


def redo(session: str, *, force: bool = False) -> Effect[Rewind, RunError]:
    @effect
    def work() -> Do[Rewind, RunError]:
        view, records = yield from _whole(session)
        if (to := redo_destination(records)) is None:
            problem = "there is no rewind to take back, or the conversation has gone on since"
            return (yield from fail(RewindError(problem, session=session)))
        return (yield from _go(view, records, to, force, redo=True))

    return holding(_sessions, session, work())


@effect
def fork(session: str, turn: int) -> Do[str, RunError]:
    """A copy that stands just before that turn. The files stay as they are."""
    yield from _before((yield from _whole(session))[1], turn)
    copy = yield from _sessions.fork(session)
    yield from rewind(copy, turn, keep_files=True)
    return copy


@effect
def diff(session: str, turn: int | None = None) -> Do[tuple[str, Sequence[str]], RunError]:
    """What the run has changed from that turn on, or in all, and the warnings."""
    view, records = yield from _whole(session)
    later = records[0 if turn is None else (yield from _before(records, turn))[0] :]
    stretches, warnings = _spans(view, later)
    if not stretches:
        return "", warnings
    trails = yield from _trails(view.info, stretches)
    return (
        yield from _checkpoints.diff(stretches[-1].before.workspace, trails.changes())
    ), warnings


def _whole(session: str) -> Do[tuple[View, list[Record]], RunError]:
    view = yield from _sessions.view(session)
    if view.info.parent is not None:
        problem = f"{session} is a subagent's session: use its root, {view.info.root}"
        return (yield from fail(RewindError(problem, session=session)))
    return view, (yield from _store.read(session))


def _before(records: Sequence[Record], turn: int | None) -> Do[tuple[int, str], RewindError]:
    """The position just before a prompt, and its text."""
    found = prompts(records)
    if not found:
        return (yield from fail(RewindError("the session has no turn to go back to")))
    if turn is not None and not 1 <= turn <= len(found):
        problem = f"there is no turn {turn}: the session's last is {len(found)}, counted from 1"
        return (yield from fail(RewindError(problem)))
    position, entry = found[-1 if turn is None else turn - 1]
    return position - 1, entry.message.text


def _go(
    view: View, records: Sequence[Record], to: Destination, force: bool, *, redo: bool
) -> Do[Rewind, RunError]:
    session, kept = view.info.id, records[: to.conversation]
    stretches, warnings = _spans(view, records[to.files :])
    done = Rewind(session, len(prompts(kept)), warnings=tuple(warnings))
    if stretches or any(isinstance(r.entry, Checkpointed) for r in records[to.files :]):
        try:
            done = yield from _restore(view, records[to.files :], stretches, done, force, redo)
        except MissingService:
            return (yield from fail(RewindError(_NO_LAYER, session=session)))
    yield from _rewind_children(view.info, kept)
    # The model, the rules and the sandbox are the user's latest choices, and no part of a turn.
    entries: dict[str, Entry] = {f"rewind{len(records)}": Rewound(to.conversation, redo)}
    entries[f"profile{len(records)}"] = Configured(view.profile)
    entries |= yield from blocking(partial(settling, view.info, records, to.conversation))
    yield from _sessions.append(session, Sound(entries))
    yield from service(Background).sweep(session)
    return done


def _spans(view: View, records: Sequence[Record]) -> tuple[list[Span], list[str]]:
    """When the run could change files in its latest workspace, and what is not covered."""
    found, warnings = spans(records), []
    marks = [r.entry.snapshot for r in records if isinstance(r.entry, Checkpointed)]
    replies = (r.entry.reply for r in records if isinstance(r.entry, Replied))
    tools = (view.briefing.by_name.get(c.name) for reply in replies for c in reply.message.calls)
    writing = any(spec and not (spec.read_only or spec.delegates) for spec in tools)
    if not marks and writing:
        warnings.append("no checkpoint was taken in those turns, so no file is covered")
    if not all(snapshot.id for snapshot in marks):
        warnings.append("some checkpoints could not be taken, so some changes are not covered")
    workspace = found[-1].before.workspace if found else ""
    for other in sorted({span.before.workspace for span in found} - {workspace}):
        warnings.append(f"the changes in {other} are not covered, since the session moved on")
    here = (span for span in found if span.before.workspace == workspace)
    return [span for span in here if (span.after or span.before).workspace == workspace], warnings


def _trails(owner: SessionInfo, stretches: Sequence[Span]) -> Do[Trails, RewindError]:
    trails = Trails()
    latest: dict[str, Nodes] = {}  # One span mostly starts where the last one ended.
    for span in stretches:
        after = span.after or (yield from _checkpoints.take(owner, span.before.workspace))
        before = latest.get(span.before.id) or (yield from _checkpoints.nodes(span.before))
        latest = {after.id: (yield from _checkpoints.nodes(after))}
        yield from blocking(partial(trails.add, span, before, latest[after.id]))
    return trails


def _restore(
    view: View,
    records: Sequence[Record],
    stretches: Sequence[Span],
    done: Rewind,
    force: bool,
    redo: bool,
) -> Do[Rewind, RunError]:
    session = view.info.id
    taken = [r.entry.snapshot for r in records if isinstance(r.entry, Checkpointed)]
    known: list[Snapshot] = [s for s in taken if s.id] + [span.before for span in stretches]
    if not known:
        return done
    workspace = known[-1].workspace
    trails = yield from _trails(view.info, stretches)
    now = yield from _checkpoints.take(view.info, workspace, trails.paths)
    plan = yield from blocking(partial(trails.plan, (yield from _checkpoints.nodes(now)), force))
    if plan.conflicts and not force:
        problem = _conflicts(plan.conflicts, any(span.author == "either" for span in stretches))
        if others := [path for path in plan.doubtful if path not in plan.conflicts]:
            problem += f". Forcing it would also take back {_DOUBTFUL}: {listed(others)}"
        return (yield from fail(RewindError(problem, plan.conflicts, session=session)))
    if plan.doubtful and not redo:
        kept = f"{_DOUBTFUL} was kept, since it may be your work: {listed(plan.doubtful)}"
        advice = "To take that back too, redo, and then rewind with force"
        done = evolve(done, warnings=(*done.warnings, f"{kept}. {advice}"))
    if plan.changes:
        planned = {plan_key(path): after for path, (_, after) in plan.changes.items()}
        mark = f"restoring{view.length}"
        yield from _sessions.append(session, Sound({mark: Restoring(now, planned, redo)}))
        yield from shield(_checkpoints.restore(workspace, plan.changes))
        after = yield from _checkpoints.take(view.info, workspace, list(plan.changes))
        yield from _sessions.append(session, Sound({f"{mark}e": Checkpointed(mark, after, True)}))
    return evolve(done, restored=tuple(plan.changes), left_out=plan.left_out)


def listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
    return ", ".join(paths[:_NAMED]) + more


def _conflicts(paths: Sequence[str], doubtful: bool) -> str:
    cause = "changed since the run touched them"
    cause += ", or since it was killed in the middle of a call" * doubtful
    return f"nothing was changed, because these files have {cause}: {listed(paths)}"


def _rewind_children(root: SessionInfo, kept: Sequence[Record]) -> Do[None, StoreError]:
    """A subagent that later turns gave more work must forget that work too."""
    standing = {root.id: {record.id for _, record in in_force(kept)}}
    for info in (yield from _store.sessions(root.id)):  # Parents come before their children.
        if info.parent is not None and info.parent in standing:
            records = yield from _store.read(info.id)
            if (to := child_destination(records, standing[info.parent])) is not None:
                standing[info.id] = {record.id for _, record in in_force(records[:to])}
                if to < len(records):
                    entry = Sound({f"rewind{len(records)}": Rewound(to)})
                    yield from _sessions.append(info.id, entry)
