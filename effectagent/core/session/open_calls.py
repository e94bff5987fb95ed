"""The calls that are open at the point which a rewind goes back to.

A message may come in the middle of a turn. If the turn has gone on since, its calls cannot be open
again: they may have run, and the ids of their answers and results are taken.
"""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve

from effectagent.core.run.openings import closing
from effectagent.core.run.replies import result_id
from effectagent.core.session.children import task_of, unfinished
from effectagent.core.session.fold import fold
from effectagent.domain import Record, SessionInfo, ToolResult, View
from effectagent.domain.log import Answered, Asked, Entry, Returned, Started
from effectagent.domain.messages import CAUTION, NO_USAGE
from effectagent.domain.view import OpenCall

_WENT_BACK = "Not finished: the user went back to a point where this call was open."
_MAY_HAVE_RUN = f" It may have taken effect. {CAUTION}"


def settling(info: SessionInfo, records: Sequence[Record], to: int) -> dict[str, Entry]:
    """The entries that close the calls which are open at `to`, if any of them has gone on."""
    past, later = fold(View(info), records[:to]), records[to:]
    by_id = {record.id: record.entry for record in later}
    started = {each.key for each in by_id.values() if isinstance(each, Started)}
    moved = started | {each.key for each in by_id.values() if isinstance(each, Answered)}
    moved |= {each.question.key for each in by_id.values() if isinstance(each, Asked)}
    if not any(each.key in moved or result_id(each.key) in by_id for each in unfinished(past)):
        return {}

    def result(left: OpenCall) -> dict[str, Entry]:
        id, known = f"{result_id(left.key)}-{len(records)}", by_id.get(result_id(left.key))
        # What a running call did to the files is not rewound, so its result is still true.
        if left.started and not task_of(left) and isinstance(known, Returned):
            return {id: evolve(known, usage=NO_USAGE)}
        text = _WENT_BACK + _MAY_HAVE_RUN * (left.started or left.key in started)
        return {id: Returned(left.key, ToolResult(left.call.id, left.call.name, text, True))}

    return closing(past.but({"length": len(records)}), result)
