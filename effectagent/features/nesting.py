"""The session in which a run takes place, and whose it is. An owner of None is the operator.

A run inside a tool, a step or a hook has a child session, and is held to the rules around it.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar
from zlib import crc32

from attrs import evolve

from effectagent import kernel
from effectagent.domain import Profile, RunError, SessionInfo, Source, StoreError, Usage, View
from effectagent.domain.log import Delegated, Spent
from effectagent.kernel import Do, Effect, Place, attempt, effect, ensuring, finish, placed, service
from effectagent.services import Sessions, Store, ToolContext, owned

T = TypeVar("T")
Y = TypeVar("Y", bound=Exception)

MAX_NESTING = 16  # Of agents that tools and steps run.
_HOOKS = 2  # The same, of those that hooks run.
_ENDLESS = (
    "the agent {} is run inside itself again and again. A hook also wraps the agents that it runs: "
    "let their calls through, as with `if request.source.depth: return inner.complete(request)`"
)
_CHILD = re.compile(r".*/t\d+(\.\d+x?)+").fullmatch
_sessions = service(Sessions)


def under_caller(profile: Profile) -> Effect[Profile, RunError]:
    """An agent that a tool, a step or a hook runs is held to the rules of the run around it."""

    def at(place: Place | None) -> Effect[Profile, RunError]:
        scope = place and place.scope
        if isinstance(scope, Source):
            return _sessions.view(scope.session).map(below)
        return kernel.succeed(below(scope.view) if isinstance(scope, ToolContext) else profile)

    def below(view: View) -> Profile:
        above = view.profile
        if (depth := above.depth + 1) > MAX_NESTING or view.info.id.count("/t0.") >= _HOOKS:
            raise kernel.mistake(RecursionError(_ENDLESS.format(profile.name)))
        model, rules = profile.model or above.model, (*profile.rules, *filter(None, above.rules))
        return evolve(
            profile, model=model, rules=rules, depth=depth, max_depth=profile.max_depth + depth
        )

    return placed(at)


def in_session(
    session: str | None,
    owner: str | None,
    title: str,
    work: Callable[[str, str | None], Effect[T, Y] | Do[T, Y]],
    agent: str = "",
) -> Effect[T, Y | StoreError]:
    """Do `work` with the id of `owner`'s session, which is made first if it is missing.

    Inside a tool or a step, a session with no id is a child, whose id follows from its place. There
    `work` also gets an id for its prompt, which is the same each time that the call runs.
    """

    def at(place: Place | None) -> Effect[T, Y | StoreError]:
        if place and isinstance(call := place.scope, ToolContext):
            if "x" in (path := place.path):  # In a second run, other work may have this place.
                path += f".{crc32(ascii((agent, title)).encode())}"
            return _below(call.view.info, call.key, path, session, owner, title, work)
        if place and isinstance(place.scope, Source) and session is None:
            return _beside(place.scope.session, place.path, title, work)
        return _enter(session, owner, title).bind(lambda id: finish(work(id, None)))

    return placed(at)


@effect
def _below(
    parent: SessionInfo,
    key: str,
    path: str,
    session: str | None,
    owner: str | None,
    title: str,
    work: Callable[..., object],
) -> Do[Any, Any]:
    if session is None:
        prompt = f"u{key}"
        id = yield from _sessions.create(f"{parent.id}/t{key}.{path}", title=title, parent=parent)
    else:
        id = yield from _enter(session, owner or parent.owner, title)
        whose = "" if id.startswith(f"{parent.id}/") else f"@{parent.id}@{parent.created}"
        prompt = f"u{key}#{path}{whose}"

    after = (yield from _sessions.view(id)).length

    def noted(usage: Usage, mark: object) -> Effect[View, StoreError]:
        entry = Delegated(key, path, id, after, parent.id, usage)
        return _sessions.append(parent.id, {f"below{key}#{path}-{mark}": entry})

    yield from noted(Usage(), mark := (yield from _sessions.view(parent.id)).length)

    def paid(child: View) -> Effect[View, StoreError]:
        if child.info.root == parent.root or child.status not in ("done", "failed"):
            return noted(child.usage, f"{mark}-paid")
        # No sum over this tree would find a session outside it.
        return _sessions.append(
            parent.id, {f"spent{key}#{path}@{child.length}": Spent(child.usage)}
        )

    return (yield from ensuring(finish(work(id, prompt)), attempt(_sessions.view(id).bind(paid))))


@effect
def _beside(parent: str, path: str, title: str, work: Callable[..., object]) -> Do[Any, Any]:
    """A hook's run is a child too. No call waits for it, so it has the key 0."""
    view = yield from _sessions.view(parent)
    id = f"{parent}/t0.{view.length}.{path}"
    yield from _sessions.create(id, title=title, parent=view.info)

    def paid(child: View) -> Effect[View, StoreError]:
        return _sessions.append(parent, {f"spent{id[len(parent) :]}": Spent(child.usage, True)})

    return (yield from ensuring(finish(work(id, None)), attempt(_sessions.view(id).bind(paid))))


@effect
def _enter(session: str | None, owner: str | None, title: str) -> Do[str, StoreError]:
    """Give the id of `owner`'s session, which is made first if nobody has one of that name."""
    if session is not None and _CHILD(session):  # Nobody may take such an id.
        return (yield from owned(session, owner)).id
    if owner is None:
        return (yield from _sessions.create(session, title=title))

    # `Sessions.create` may be a user's own, which knows nothing of owners.
    @kernel.around(Store.create)
    def signing(inner: Store, info: SessionInfo) -> Do[bool, StoreError]:
        made = yield from inner.create(evolve(info, owner=owner))
        if made and (yield from inner.find(info.id)).owner != owner:
            yield from inner.delete(info.id)
            raise StoreError("this store drops SessionInfo.owner: make it keep that")
        return made

    id = yield from kernel.locally(_sessions.create(session, title=title), signing)
    return (yield from owned(id, owner)).id
