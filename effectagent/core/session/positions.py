"""Reading a log that has rewinds in it. Positions count from 1, and 0 is before the first entry.

A `Rewound` entry puts the session where it was at an earlier position. That position may itself
lie in turns that were rewound, which is all that a redo is.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from attrs import frozen

from effectagent.domain import Record
from effectagent.domain.log import Prompted, Replied, Restoring, Rewound


def in_force(records: Sequence[Record]) -> list[tuple[int, Record]]:
    """The records of a whole log that no rewind has taken back, each with its position."""
    found, position = [], len(records)
    while position:
        record = records[position - 1]
        if isinstance(record.entry, Rewound):
            position = min(record.entry.to, position - 1)
        else:
            found.append((position, record))
            position -= 1
    return found[::-1]


def prompts(records: Sequence[Record]) -> list[tuple[int, Prompted]]:
    """The user's messages that are in force. Turn N starts at the Nth."""
    return [(at, r.entry) for at, r in in_force(records) if isinstance(r.entry, Prompted)]


@frozen
class Destination:
    conversation: int
    files: int  # Earlier for a redo, since a rewind restores files before it logs `Rewound`.


def redo_destination(records: Sequence[Record]) -> Destination | None:
    """Where the latest rewind started, unless the conversation has gone on since."""
    undone: list[Destination] = []
    restoring: int | None = None
    for before, record in enumerate(records):
        entry = record.entry
        if isinstance(entry, Prompted | Replied):
            undone, restoring = [], None
        elif isinstance(entry, Restoring) and not entry.redo and restoring is None:
            restoring = before
        elif isinstance(entry, Rewound):
            if not entry.redo:
                undone.append(Destination(before, before if restoring is None else restoring))
            elif restoring is None and undone:
                undone.pop()
            restoring = None
    if restoring is not None:  # That rewind was cut short, so only files have changed.
        return Destination(len(records), restoring)
    return undone[-1] if undone else None


def child_destination(records: Sequence[Record], parents: Collection[str]) -> int | None:
    """Where a subagent's log belongs, given the ids that are in force in its parent's.

    That is the end of its work for the last call that still stands. None if no call does.
    """
    callers = [0]  # At each position, the parent's reply that the subagent was working for.
    for record in records:
        if isinstance(record.entry, Rewound):
            callers.append(callers[record.entry.to])
        else:
            callers.append(record.prompted_by or callers[-1])
    standing = [(reply, at) for at, reply in enumerate(callers) if f"a{reply}" in parents]
    return max(standing)[1] if standing else None
