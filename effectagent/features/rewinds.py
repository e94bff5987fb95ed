"""Undo and redo by turns: where a session is to go, and when it may not."""

from collections.abc import Sequence
from functools import partial

from attrs import evolve

from effectagent.domain import Record, Rewind, RewindError, RunError, log
from effectagent.kernel import Do, Effect, around, effect, fail, service
from effectagent.rules import in_force, take_back
from effectagent.services import Move, Rewinds, Sessions, Store, holding

_sessions, _store, _rewinds = service(Sessions), service(Store), service(Rewinds)


def rewind(
    session: str, turn: int | None = None, *, keep_files: bool = False, force: bool = False
) -> Effect[Rewind, RunError]:
    move = _rewinds.plan(session, turn).map(partial(evolve, keep_files=keep_files, force=force))
    return holding(_sessions, session, move.bind(_rewinds.move))


def redo(session: str, *, force: bool = False) -> Effect[Rewind, RunError]:
    def forward(last: Move) -> Effect[Rewind, RunError]:
        to = _redo_destination(last.records, force)
        return _rewinds.move(Move(last.view, last.records, to, redo=True, force=force))

    return holding(_sessions, session, _rewinds.plan(session, None).bind(forward))


class LoggedRewinds:
    @effect
    def plan(self, session: str, turn: int | None) -> Do[Move, RunError]:
        view = yield from _sessions.view(session)
        if view.info.is_subagents:
            problem = f"{session} is a subagent's session: use its root, {view.info.root}"
            raise RewindError(problem, session=session)
        if view.profile.program:
            raise RewindError(f"{session} is a workflow's run, which has no turns", session=session)
        found = _prompts(records := (yield from _store.read(session)))
        if not found and turn is None:
            return Move(view, records, None)
        if turn is not None and not 1 <= turn <= len(found):
            problem = f"there is no turn {turn}: the session's last is {len(found)}, counted from 1"
            raise RewindError(problem)
        position, entry = found[-1 if turn is None else turn - 1]
        return Move(view, records, position - 1, entry.message.text)

    @effect
    def move(self, move: Move) -> Do[Rewind, RunError]:
        session = move.view.info.id
        if move.to is None:
            problem = "there is no rewind to take back, or the session has changed since"
            problem = problem if move.redo else "the session has no turn to go back to"
            raise RewindError(problem, session=session)
        yield from take_back(move.view, move.records, log.Rewound(move.to, move.redo))
        return Rewind(session, len(_prompts(move.records[: move.to])), move.prompt)


def _prompts(records: Sequence[Record]) -> list[tuple[int, log.Prompted]]:
    """The user's messages that are in force. Turn N starts at the Nth."""
    return [(at, r.entry) for at, r in in_force(records) if isinstance(r.entry, log.Prompted)]


def _redo_destination(records: Sequence[Record], force: bool) -> int | None:
    """Where the latest rewind started, unless a redo would lose a message or a state's change."""
    undone: list[int] = []
    for before, record in enumerate(records):
        entry = record.entry
        is_change = isinstance(entry, log.Changed) and entry.patch and not force
        if is_change or isinstance(entry, log.Prompted | log.Replied):
            undone = []
        elif isinstance(entry, log.Rewound) and not entry.redo:
            undone.append(before)
        elif isinstance(entry, log.Rewound) and undone[-1:] == [entry.to]:
            undone.pop()
    return undone[-1] if undone else None


@around(Rewinds.move)
def without_checkpoints(inner: Rewinds, move: Move) -> Effect[Rewind, RunError]:
    """Files that no layer has seen to must not pass for taken back."""
    if move.keep_files or move.to is None:
        return inner.move(move)
    later = move.records[move.to - move.redo :]  # A rewind restores files just before it is logged.
    if any(record.id.startswith(("checkpoint-", "restoring")) for record in later):
        problem = "these turns have checkpoints: add the `checkpoints()` layer, or keep the files"
        return fail(RewindError(problem, session=move.view.info.id))
    replies = (r.entry.reply for r in later[move.redo :] if isinstance(r.entry, log.Replied))
    tools = (move.view.briefing.by_name.get(c.name) for it in replies for c in it.message.calls)
    writing = any(spec and not (spec.read_only or spec.delegates) for spec in tools)
    warnings = ("no checkpoint was taken in those turns, so no file is covered",) * writing
    return inner.move(move).map(lambda done: evolve(done, warnings=(*done.warnings, *warnings)))
