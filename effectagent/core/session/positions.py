"""Reading a log that has rewinds in it. Positions count from 1, and 0 is before the first entry.

A `Rewound` entry puts the session where it was at an earlier position. That position may itself
lie in turns that were rewound, which is all that a redo is.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from effectagent.domain import Record
from effectagent.domain.log import Prompted, Replied, Rewound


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


def redo_destination(records: Sequence[Record]) -> int | None:
    """Where the latest rewind started, unless the conversation has gone on since."""
    undone: list[int] = []
    for before, record in enumerate(records):
        entry = record.entry
        if isinstance(entry, Prompted | Replied):
            undone = []
        elif isinstance(entry, Rewound) and not entry.redo:
            undone.append(before)
        elif isinstance(entry, Rewound) and undone[-1:] == [entry.to]:
            undone.pop()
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
