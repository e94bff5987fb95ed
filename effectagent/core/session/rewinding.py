"""Taking a conversation back to an earlier turn, and forward again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from attrs import evolve

from effectagent.core.session.open_calls import settling
from effectagent.core.session.positions import child_destination, in_force, redo_destination
from effectagent.domain import Record, Rewind, RewindError, RunError, SessionInfo, StoreError
from effectagent.domain.log import Configured, Entry, Prompted, Rewound, Sound
from effectagent.kernel import Do, Effect, blocking, effect, fail, service
from effectagent.services import Background, Move, Rewinds, Sessions, Store, holding

_sessions, _store, _rewinds = service(Sessions), service(Store), service(Rewinds)


def rewind(
    session: str, turn: int | None = None, *, keep_files: bool = False, force: bool = False
) -> Effect[Rewind, RunError]:
    move = _rewinds.plan(session, turn).map(partial(evolve, keep_files=keep_files, force=force))
    return holding(_sessions, session, move.bind(_rewinds.move))


def redo(session: str, *, force: bool = False) -> Effect[Rewind, RunError]:
    def forward(last: Move) -> Effect[Rewind, RunError]:
        to = redo_destination(last.records)
        return _rewinds.move(Move(last.view, last.records, to, redo=True, force=force))

    return holding(_sessions, session, _rewinds.plan(session, None).bind(forward))


class LoggedRewinds:
    @effect
    def plan(self, session: str, turn: int | None) -> Do[Move, RunError]:
        view = yield from _sessions.view(session)
        if view.info.is_subagents:
            problem = f"{session} is a subagent's session: use its root, {view.info.root}"
            return (yield from fail(RewindError(problem, session=session)))
        found = _prompts(records := (yield from _store.read(session)))
        if not found and turn is None:
            return Move(view, records, None)
        if turn is not None and not 1 <= turn <= len(found):
            problem = f"there is no turn {turn}: the session's last is {len(found)}, counted from 1"
            return (yield from fail(RewindError(problem)))
        position, entry = found[-1 if turn is None else turn - 1]
        return Move(view, records, position - 1, entry.message.text)

    @effect
    def move(self, move: Move) -> Do[Rewind, RunError]:
        info, records = move.view.info, move.records
        if move.to is None:
            problem = "there is no rewind to take back, or the conversation has gone on since"
            problem = problem if move.redo else "the session has no turn to go back to"
            return (yield from fail(RewindError(problem, session=info.id)))
        yield from _rewind_children(info, kept := records[: move.to])
        # The model, the rules and the sandbox are the user's latest choices, and no part of a turn.
        entries: dict[str, Entry] = {f"rewind{len(records)}": Rewound(move.to, move.redo)}
        entries[f"profile{len(records)}"] = Configured(move.view.profile)
        entries |= yield from blocking(partial(settling, info, records, move.to))
        yield from _sessions.append(info.id, Sound(entries))
        yield from service(Background).sweep(info.id)
        return Rewind(info.id, len(_prompts(kept)), move.prompt)


def _prompts(records: Sequence[Record]) -> list[tuple[int, Prompted]]:
    """The user's messages that are in force. Turn N starts at the Nth."""
    return [(at, r.entry) for at, r in in_force(records) if isinstance(r.entry, Prompted)]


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
