"""Sessions and their owners: the one check that every operation makes, and what an owner can list,
read, copy and delete.

An owner of None is the operator, who may name any session.
"""

from __future__ import annotations

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from math import isfinite

from attrs import evolve

from effectagent.core.session.chat import chat
from effectagent.core.session.owner_rules import is_subagents
from effectagent.core.session.sessions import delete_tree
from effectagent.domain import (
    InvalidCursor,
    Record,
    SessionInfo,
    StoreError,
)
from effectagent.domain.chat import ChatMessage, SessionPage
from effectagent.domain.log import Began, Returned
from effectagent.kernel import Do, Effect, around, blocking, effect, fail, locally, service
from effectagent.kernel.effects import T, Y
from effectagent.services import Sessions, Store, holding, owned
from effectagent.services.helpers import main_only

MAX_PAGE = 1000
_RECORDS = 200
_BLANK = Record("", Began())
_sessions, _store = service(Sessions), service(Store)


def as_owner(owner: str | None, session: str, work: Effect[T, Y]) -> Effect[T, Y | StoreError]:
    """Do `work`, unless the session is somebody else's."""
    return work if owner is None else owned(session, owner).bind(lambda _: work)


@effect
def enter(session: str | None, owner: str | None, title: str) -> Do[str, StoreError]:
    """Give the id of `owner`'s session, which is made first if nobody has one of that name."""
    if session is not None and is_subagents(session):
        return (yield from owned(session, owner)).id
    if owner is None:
        return (yield from _sessions.create(session, title=title))

    # `Sessions.create` may be a user's own, which knows nothing of owners.
    @around(Store.create)
    def signing(inner: Store, info: SessionInfo) -> Do[bool, StoreError]:
        made = yield from inner.create(evolve(info, owner=owner))
        if made and (yield from inner.find(info.id)).owner != owner:
            yield from inner.delete(info.id)
            yield from fail(StoreError("this store drops SessionInfo.owner: make it keep that"))
        return made

    id = yield from locally(_sessions.create(session, title=title), signing)
    return (yield from owned(id, owner)).id


@effect
def history(session: str, tools: bool) -> Do[list[ChatMessage], StoreError]:
    records: list[Record] = []
    while more := (yield from _store.read(session, len(records), _RECORDS)):
        # Results are most of a log's size, so those that nobody wants only keep their places.
        records += [_BLANK if isinstance(r.entry, Returned) and not tools else r for r in more]
    return (yield from blocking(lambda: chat(records, tools)))


@effect
def page(owner: str | None, limit: int, after: str | None) -> Do[SessionPage, StoreError]:
    try:
        before = _place(after) if after else None
    except ValueError:  # It comes back from a browser, so a bad one is a failure and no bug.
        return (yield from fail(InvalidCursor(f"{after!r:.60} is no cursor of a page of sessions")))
    found = yield from _store.newest(owner, limit + 1, before)
    return SessionPage(tuple(found[:limit]), _cursor(found[:limit]) if found[limit:] else None)


def _cursor(listed: Sequence[SessionInfo]) -> str:
    """A place in the order and not a session, so that it outlasts deletions and additions."""
    return urlsafe_b64encode(f"{listed[-1].created!r} {listed[-1].id}".encode()).decode().strip("=")


def _place(cursor: str) -> tuple[float, str]:
    created, id = urlsafe_b64decode(f"{cursor}==").decode().split(" ", 1)
    if not isfinite(float(created)) or "\0" in id:
        raise ValueError(cursor)
    return float(created), id


@effect
def delete(session: str, owner: str | None) -> Do[None, StoreError]:
    info = yield from owned(session, owner)
    yield from main_only(info)
    yield from holding(_sessions, session, delete_tree(_store, session))
