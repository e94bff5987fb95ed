"""Taking files back with the conversation, and bringing back what that overwrote.

The plan goes in the log, then the files are restored, and last the conversation moves. So after a
kill the same rewind finishes the work, and a redo takes it back. The plan names a snapshot of all
that it overwrites, which is kept for as long as the session is.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from attrs import evolve

from effectagent.coding.tools.paths import within
from effectagent.coding.undo import planning, snapshots
from effectagent.coding.undo.planning import Plan, Span, Trails, plan_key
from effectagent.coding.undo.snapshots import Change, Checkpointed, Node, Restoring, Snapshot
from effectagent.domain import Record, Rewind, RewindError, RunError, SessionInfo, View
from effectagent.domain.log import Prompted, Replied, Rewound
from effectagent.kernel import Do, Effect, Layer, around, blocking, effect, locally, service, shield
from effectagent.services import Move, Rewinds, Sessions, holding

_Planned = tuple[Snapshot, Plan]
_NAMED = 20
_DOUBTFUL = "what replaced an ignored path or changed while a background command ran"
_sessions, _rewinds = service(Sessions), service(Rewinds)
_checkpoints = service(snapshots.Checkpoints)


def moving(cautious: bool = False) -> Layer:
    return around(Rewinds.move)(lambda inner, move: _move(inner, move, cautious))


def cautiously(rewind: Effect[Rewind, RunError]) -> Effect[Rewind, RunError]:
    """Keep the files whose author is not known. It is for when nobody can be asked about them."""
    return locally(rewind, moving(cautious=True))


@effect
def _move(inner: Rewinds, move: Move, cautious: bool) -> Do[Rewind, RunError]:
    start, info = move.to, move.view.info
    if move.redo and (cut_short := _first_restoring(move.records)) is not None:
        move, start = evolve(move, to=len(move.records)), cut_short  # Only files have changed.
    elif move.redo and move.to is not None:
        start = _first_restoring(move.records[: move.to]) or move.to
    records = () if start is None or move.keep_files else move.records[start:]
    if not any(isinstance(record.entry, Checkpointed | Restoring) for record in records):
        return (yield from inner.move(move))
    stretches, warnings = _spans(records)
    now, plan = yield from _plan(move, records, cautious)
    if plan.conflicts and not move.force:
        problem = "nothing was changed, because these files have changed since the run touched them"
        if any(span.author == "either" for span in stretches):
            problem += ", or since it was killed in the middle of a call"
        problem += f": {listed(plan.conflicts)}"
        if others := sorted({*plan.doubtful} - {*plan.conflicts}):
            problem += f". Forcing it would also take back {_DOUBTFUL}: {listed(others)}"
        raise RewindError(problem, (*plan.conflicts,), session=info.id)
    yield from _write(move.view, now, plan.changes, redo=move.redo)
    unclaimed = plan.unclaimed if cautious else ()
    for what, paths in (_DOUBTFUL, plan.doubtful), ("what changed while a command ran", unclaimed):
        if paths and not move.redo:
            kept = f"{what} was kept, since it may be your work: {listed(paths)}"
            warnings.append(f"{kept}. To take that back too, redo, and then rewind with force")
    done = yield from inner.move(evolve(move, keep_files=True))
    left_out = tuple(plan.left_out)
    return evolve(done, restored=(*plan.changes,), left_out=left_out, warnings=(*warnings,))


@effect
def unclaimed(session: str) -> Do[tuple[str, ...], RunError]:
    """The files that undoing a turn would overwrite or remove, though their author is not known."""
    move = yield from _rewinds.plan(session, None)
    _, plan = yield from _plan(move, () if move.to is None else move.records[move.to :], False)
    return () if plan.conflicts else tuple(plan.unclaimed)


@effect
def diff(session: str, turn: int | None = None) -> Do[tuple[str, Sequence[str]], RunError]:
    """What the run has changed from that turn on, or in all, and the warnings."""
    move = yield from _rewinds.plan(session, turn)
    stretches, warnings = _spans(move.records[move.to if turn else 0 :])
    if not stretches:
        return "", warnings
    changes = (yield from _trails(move.view.info, stretches)).changes()
    return (yield from _checkpoints.diff(stretches[-1].before.workspace, changes)), warnings


def restore(
    session: str, paths: Sequence[str] = (), *, older: int = 0
) -> Effect[tuple[str, ...], RunError]:
    """Bring back files that rewinds overwrote or removed, and give the paths that this changed.

    It needs the `checkpoints` layer. The conversation stays as it is.

    Args:
        paths: Files or folders, relative to the workspace. By default they are all that the latest
            rewinds changed, counting back to the prompt before them.
        older: How many of a file's kept versions to pass over. The second is what an earlier
            `restore` replaced, if that was new.
    """

    @effect
    def work() -> Do[tuple[str, ...], RunError]:
        move = yield from _rewinds.plan(session, None)
        view, (workspace, kept, latest) = move.view, (yield from _kept(move.records))
        chosen = [] if paths else latest
        for path in paths:
            whole = os.path.normpath(os.path.join(workspace, path))
            if not (below := [each for each in kept if within(whole, f"{workspace}/{each}")]):
                raise RewindError(f"no rewind has overwritten or removed {path}")
            chosen += below
        if not (wanted := {p: kept[p][older] for p in chosen if older < len(kept[p])}):
            what = "so old a version" if chosen else "any file: no rewind has overwritten one"
            raise RewindError(f"the session has not kept {what}")
        now = yield from _checkpoints.take(view.info, workspace, list(wanted))
        nodes = yield from _checkpoints.nodes(now)
        if lost := [p for p in wanted if planning.node_at(nodes, p) == snapshots.LEFT_OUT]:
            problem = f"no copy could be kept of what is there now, so move it: {listed(lost)}"
            raise RewindError(problem)
        changes, _ = planning.changes_to(wanted, nodes)
        yield from _write(view, now, changes, redo=True, by_hand=True)
        return tuple(changes)

    return holding(_sessions, session, work())


def _kept(records: Sequence[Record]) -> Do[tuple[str, dict[str, list[Node]], list[str]], RunError]:
    """The workspace, the overwritten versions of each path, and the paths of the latest rewinds."""
    marks = [record.entry for record in records if isinstance(record.entry, Restoring)]
    workspace = marks[-1].snapshot.workspace if marks else ""
    kept: dict[str, list[Node]] = {}
    left: dict[str, Node] = {}  # What we have put there since the last prompt, which is no loss.
    latest: list[str] = []
    for mark in (record.entry for record in records):
        if isinstance(mark, Prompted):
            left = {}
        elif isinstance(mark, Restoring) and mark.snapshot.workspace == workspace:
            latest = latest if left or mark.redo else []
            for path, node in (yield from _checkpoints.nodes(mark.snapshot)).items():
                key = plan_key(path)
                if snapshots.is_file(node) and key in mark.planned and left.get(key) != node:
                    kept.setdefault(path, []).insert(mark.by_hand, node)
                    latest += [] if mark.by_hand else [path]
            left |= mark.planned
    return workspace, {path: [*dict.fromkeys(nodes)] for path, nodes in kept.items()}, latest


def _first_restoring(records: Sequence[Record]) -> int | None:
    """Where a rewind that `records` end in the middle of began to restore files."""
    found = None
    for at in reversed(range(len(records))):
        if isinstance(entry := records[at].entry, Prompted | Replied | Rewound):
            break
        found = at if isinstance(entry, Restoring) and not entry.redo else found
    return found


def _spans(records: Sequence[Record]) -> tuple[list[Span], list[str]]:
    """When the run could change files in its latest workspace, and what is not covered."""
    found, warnings = planning.spans(records), []
    if not all(r.entry.snapshot.id for r in records if isinstance(r.entry, Checkpointed)):
        warnings.append("some checkpoints could not be taken, so some changes are not covered")
    workspace = found[-1].before.workspace if found else ""
    for other in sorted({span.before.workspace for span in found} - {workspace}):
        warnings.append(f"the changes in {other} are not covered, since the session moved on")
    here = (span for span in found if span.before.workspace == workspace)
    return [span for span in here if (span.after or span.before).workspace == workspace], warnings


def _trails(owner: SessionInfo, stretches: Sequence[Span]) -> Do[Trails, RewindError]:
    trails = Trails()
    latest: dict[str, planning.Nodes] = {}  # One span mostly starts where the last one ended.
    for span in stretches:
        before = latest.get(span.before.id) or (yield from _checkpoints.nodes(span.before))
        also = [path for path in before if plan_key(path) in span.planned] if span.planned else ()
        after = span.after or (yield from _checkpoints.take(owner, span.before.workspace, also))
        latest = {after.id: (yield from _checkpoints.nodes(after))}
        yield from blocking(partial(trails.add, span, before, latest[after.id]))
    return trails


def _plan(move: Move, records: Sequence[Record], cautious: bool) -> Do[_Planned, RewindError]:
    """The workspace as it is, and how to take it back to before `records`."""
    owner, (stretches, _) = move.view.info, _spans(records)
    taken = [r.entry.snapshot for r in records if isinstance(r.entry, Checkpointed)]
    if not (known := [each for each in taken if each.id] + [span.before for span in stretches]):
        return Snapshot("", ""), Plan()  # No checkpoint could be taken.
    trails = yield from _trails(owner, stretches)
    now = yield from _checkpoints.take(owner, known[-1].workspace, trails.paths)
    nodes = yield from _checkpoints.nodes(now)
    return now, (yield from blocking(partial(trails.plan, nodes, move.force, cautious)))


def _write(
    view: View, now: Snapshot, changes: Mapping[str, Change], redo: bool, by_hand: bool = False
) -> Do[None, RunError]:
    if changes:
        session, mark = view.info.id, f"restoring{view.length}"
        planned = {plan_key(path): str(after) for path, (_, after) in changes.items()}
        yield from _sessions.append(session, {mark: Restoring(now, planned, redo, by_hand)})
        yield from shield(_checkpoints.restore(now.workspace, changes))
        after = yield from _checkpoints.take(view.info, now.workspace, list(changes))
        yield from _sessions.append(session, {f"{mark}e": Checkpointed(mark, after, True)})


def listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
    return ", ".join(paths[:_NAMED]) + more
