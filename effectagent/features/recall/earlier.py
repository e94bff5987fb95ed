"""`recall` for an agent that has `memory`: it also reaches its owner's facts and other sessions."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from effectagent.domain import SessionInfo, SessionNotFound, StoreError, View
from effectagent.features.memory.facts import keys_of, known
from effectagent.features.recall.hits import HITS, Hit, found_in, hit_in
from effectagent.features.recall.search import Query, matches, rank, row_of
from effectagent.kernel import Do, blocking, service
from effectagent.services import Sessions, Store

MAX_SESSIONS = 500
_EACH = 3  # Candidates from each session.
_store, _sessions = service(Store), service(Sessions)


def remembers(view: View) -> bool:
    """A tool of the user's own may have the same name."""
    if (spec := view.briefing.by_name.get("memory")) is None:
        return False
    from effectagent.features.memory.tool import memory  # Most agents never need it made.

    return spec.description == memory.spec.description


def home_of(view: View, id: str) -> Do[tuple[View, str], StoreError]:
    """The session that an id such as "monday:a3" belongs to, and the id within it."""
    homes = [each for each in (yield from _others(view.info)) if id.startswith(f"{each}:")]
    if not homes:
        return view, id
    home = max(homes, key=len)
    return (yield from _sessions.view(home)), id[len(home) + 1 :]


def with_earlier(view: View, query: Query, own: Sequence[Hit]) -> Do[list[Hit], StoreError]:
    """Scores of different sessions cannot be compared, so their best are ranked again together."""
    pool: list[tuple[str, Hit]] = []
    for fact in (yield from known(keys_of(view.info.owner, view.info.workspace))):
        pool.append(("", (yield from hit_in(fact, query, "", "remembered"))))
    pool += [("", hit) for hit in own]
    for session in (yield from _others(view.info)):
        with suppress(SessionNotFound):  # It was deleted meanwhile.
            pool += [(session, hit) for hit in (yield from _best_of(session, query))]
    rows = ((str(number), *row_of(hit.text)) for number, (_, hit) in enumerate(pool))
    order = yield from blocking(lambda: rank([matches(rows, query)], in_order=False))
    hits: dict[str, Hit] = {}  # By text, since a fork repeats its original.
    for session, hit in sorted((pool[int(n)] for n in order), key=lambda at: not at[1].spot.exact):
        hits.setdefault(hit.text, hit._replace(id=f"{session}:{hit.id}") if session else hit)
    return list(hits.values())[:HITS]


def _best_of(session: str, query: Query) -> Do[list[Hit], StoreError]:
    if not (yield from _store.search(session, query.text, 0, 1)):
        return []
    return (yield from found_in((yield from _sessions.view(session)), query, (), _EACH))


def _others(info: SessionInfo) -> Do[list[str], StoreError]:
    """Without an owner, the store lists everybody's, and the folder is what sets people apart."""
    return [
        each.id
        for each in (yield from _store.newest(info.owner, MAX_SESSIONS))
        if each.id != info.id
        and each.owner == info.owner
        and (info.owner is not None or each.workspace == info.workspace)
    ]
