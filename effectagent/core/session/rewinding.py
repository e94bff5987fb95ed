"""Taking a session back to an earlier position, and forward again.

A `Rewound` entry puts the session where it was at an earlier position. That position may itself lie
in turns that were rewound, which is all that a redo is. Positions count from 1.
"""

from collections.abc import Collection, Sequence

from attrs import evolve

from effectagent.core.run.openings import closing
from effectagent.core.run.replies import result_id
from effectagent.core.session.reader import Reader
from effectagent.core.session.unfinished import task_of, unfinished
from effectagent.domain import Record, RunError, SessionInfo, StoreError, ToolResult, View, log
from effectagent.domain.messages import CAUTION, NO_USAGE
from effectagent.domain.view import OpenCall
from effectagent.kernel import Do, effect, service
from effectagent.services import Background, Sessions, Store

_Entries = dict[str, log.Entry]
_sessions, _store = service(Sessions), service(Store)


@effect
def take_back(view: View, records: Sequence[Record], entry: log.Rewound) -> Do[None, RunError]:
    """Append a rewind to a whole log, as the session's writer, and keep the session valid.

    Its subagents go back too, calls that cannot be open again are closed, and later jobs stop.
    """
    yield from _rewind_children(view.info, records[: entry.to])
    # The model, the rules and the sandbox are the user's latest choices, and no part of a turn.
    entries: _Entries = {f"rewind{len(records)}": entry}
    entries[f"profile{len(records)}"] = log.Configured(view.profile)
    entries |= yield from _closed(view.info, records, entry.to)
    yield from _sessions.append(view.info.id, log.Sound(entries))
    yield from service(Background).sweep(view.info.id)


def _rewind_children(root: SessionInfo, kept: Sequence[Record]) -> Do[None, StoreError]:
    """A subagent that later turns gave more work must forget that work too."""
    standing = {root.id: {record.id for _, record in in_force(kept)}}
    for info in (yield from _store.sessions(root.id)):  # Parents come before their children.
        if info.parent is not None and info.parent in standing:
            records = yield from _store.read(info.id)
            if (to := child_destination(records, standing[info.parent])) is not None:
                standing[info.id] = {record.id for _, record in in_force(records[:to])}
                if to < len(records):
                    entry = log.Sound({f"rewind{len(records)}": log.Rewound(to)})
                    yield from _sessions.append(info.id, entry)


def _closed(info: SessionInfo, records: Sequence[Record], to: int) -> Do[_Entries, StoreError]:
    """The entries that close the calls which are open at `to`, if any of them has gone on.

    A message may come in the middle of a turn. If the turn has gone on since, its calls cannot be
    open again: they may have run, and the ids of their answers and results are taken.
    """
    by_id = {record.id: record.entry for record in records[to:]}
    started = {each.key for each in by_id.values() if isinstance(each, log.Started)}
    moved = {each.key for each in by_id.values() if isinstance(each, log.Answered | log.Returned)}
    moved |= started | {each.question.key for each in by_id.values() if isinstance(each, log.Asked)}
    if all(f"a{key.partition('.')[0]}" in by_id for key in moved):
        return {}  # They all belong to later turns.
    past = yield from Reader(info).skip(to)
    if not any(each.key in moved for each in unfinished(past)):
        return {}

    def result(left: OpenCall) -> _Entries:
        id, known = f"{result_id(left.key)}-{len(records)}", by_id.get(result_id(left.key))
        # What a running call did to the files is not rewound, so its result is still true.
        if left.started and not task_of(left) and isinstance(known, log.Returned):
            return {id: evolve(known, usage=NO_USAGE)}
        text = "Not finished: the user went back to a point where this call was open."
        text += f" It may have taken effect. {CAUTION}" * (left.started or left.key in started)
        return {id: log.Returned(left.key, ToolResult(left.call.id, left.call.name, text, True))}

    return closing(past.but({"length": len(records)}), result)


def in_force(records: Sequence[Record]) -> list[tuple[int, Record]]:
    """Give the records of a whole log that no rewind has taken back, each with its position."""
    found, position = [], len(records)
    while position:
        record = records[position - 1]
        if isinstance(record.entry, log.Rewound):
            position = min(record.entry.to, position - 1)
        else:
            found.append((position, record))
            position -= 1
    return found[::-1]


def child_destination(records: Sequence[Record], parents: Collection[str]) -> int | None:
    """Where a subagent's log belongs, given the ids that are in force in its parent's.

    That is the end of its work for the last call that still stands. None if no call does.
    """
    callers = [0]  # At each position, the parent's reply that the subagent was working for.
    for record in records:
        if isinstance(record.entry, log.Rewound):
            callers.append(callers[record.entry.to])
        else:
            callers.append(record.prompted_by or callers[-1])
    standing = [(reply, at) for at, reply in enumerate(callers) if f"a{reply}" in parents]
    return max(standing)[1] if standing else None
