"""The session in which a run takes place, and whose it is. An owner of None is the operator."""

import re
from collections.abc import Callable
from typing import Any

from attrs import evolve

from effectagent.core.session.sessions import delete_tree
from effectagent.domain import SessionInfo, Source, StoreError, Usage, View
from effectagent.domain.log import Delegated, Spent
from effectagent.domain.messages import NO_USAGE
from effectagent.kernel import (
    Do,
    Effect,
    Place,
    around,
    attempt,
    effect,
    ensuring,
    locally,
    placed,
    service,
)
from effectagent.kernel.effects import T, Y, described
from effectagent.services import Sessions, Store, ToolContext, holding, owned
from effectagent.services.helpers import main_only

_CHILD = re.compile(r".*/t\d+(\.\d+x?)+").fullmatch
_sessions, _store = service(Sessions), service(Store)


def in_session(
    session: str | None,
    owner: str | None,
    title: str,
    work: Callable[[str, str | None], Effect[T, Y] | Do[T, Y]],
) -> Effect[T, Y | StoreError]:
    """Do `work` with the id of `owner`'s session, which is made first if it is missing.

    Inside a tool or a step, a session with no id is a child, whose id follows from its place. There
    `work` also gets an id for its prompt, which is the same each time that the call runs.
    """

    run = described(work)

    def at(place: Place | None) -> Effect[T, Y | StoreError]:
        if place and isinstance(call := place.scope, ToolContext):
            return _below(call.view.info, call.key, place.path, session, owner, title, run)
        if place and isinstance(place.scope, Source) and session is None:
            return _beside(place.scope.session, place.path, title, run)
        return enter(session, owner, title).bind(lambda id: run(id, None))

    return placed(at)


@effect
def _below(
    parent: SessionInfo,
    key: str,
    path: str,
    session: str | None,
    owner: str | None,
    title: str,
    work: Callable[[str, str | None], Effect[Any, Any]],
) -> Do[Any, Any]:
    if session is None:
        prompt = f"u{key}"
        id = yield from _sessions.create(f"{parent.id}/t{key}.{path}", title=title, parent=parent)
    else:
        id = yield from enter(session, owner or parent.owner, title)
        whose = "" if id.startswith(f"{parent.id}/") else f"@{parent.id}@{parent.created}"
        prompt = f"u{key}#{path}{whose}"

    after = (yield from _sessions.view(id)).length

    def noted(usage: Usage, mark: object) -> Effect[View, StoreError]:
        entry = Delegated(key, path, id, after, parent.id, usage)
        return _sessions.append(parent.id, {f"below{key}#{path}-{mark}": entry})

    yield from noted(NO_USAGE, mark := (yield from _sessions.view(parent.id)).length)

    def paid(child: View) -> Effect[View, StoreError]:
        if child.info.root == parent.root or child.status not in ("done", "failed"):
            return noted(child.usage, f"{mark}-paid")
        # No sum over this tree would find a session outside it.
        return _sessions.append(
            parent.id, {f"spent{key}#{path}@{child.length}": Spent(child.usage)}
        )

    return (yield from ensuring(work(id, prompt), attempt(_sessions.view(id).bind(paid))))


@effect
def _beside(
    parent: str, path: str, title: str, work: Callable[[str, None], Effect[Any, Any]]
) -> Do[Any, Any]:
    """A hook's run is a child too. No call waits for it, so it has the key 0."""
    view = yield from _sessions.view(parent)
    id = f"{parent}/t0.{view.length}.{path}"
    yield from _sessions.create(id, title=title, parent=view.info)
    spent = _sessions.view(id).map(
        lambda child: {f"spent{id[len(parent) :]}": Spent(child.usage, True)}
    )
    paying = spent.bind(lambda entry: _sessions.append(parent, entry))
    return (yield from ensuring(work(id, None), attempt(paying)))


@effect
def enter(session: str | None, owner: str | None, title: str) -> Do[str, StoreError]:
    """Give the id of `owner`'s session, which is made first if nobody has one of that name."""
    if session is not None and _CHILD(session):  # Nobody may take such an id.
        return (yield from owned(session, owner)).id
    if owner is None:
        return (yield from _sessions.create(session, title=title))

    # `Sessions.create` may be a user's own, which knows nothing of owners.
    @around(Store.create)
    def signing(inner: Store, info: SessionInfo) -> Do[bool, StoreError]:
        made = yield from inner.create(evolve(info, owner=owner))
        if made and (yield from inner.find(info.id)).owner != owner:
            yield from inner.delete(info.id)
            raise StoreError("this store drops SessionInfo.owner: make it keep that")
        return made

    id = yield from locally(_sessions.create(session, title=title), signing)
    return (yield from owned(id, owner)).id


@effect
def delete(session: str, owner: str | None) -> Do[None, StoreError]:
    info = yield from owned(session, owner)
    yield from main_only(info)
    yield from holding(_sessions, session, delete_tree(_store, session))
