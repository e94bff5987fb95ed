"""Short programs over the services, which the core and features both need."""

from effectagent.domain import Question, SessionInfo, SessionNotFound, StoreError
from effectagent.kernel import Do, Effect, bracket, catch, effect, fail, service, succeed
from effectagent.kernel.effects import T, Y
from effectagent.services.core import Sessions
from effectagent.services.storage import Store

MAX_OWNER = 200


def holding(sessions: Sessions, session: str, work: Effect[T, Y]) -> Effect[T, Y | StoreError]:
    """Do `work` as the session's one writer."""
    return bracket(sessions.claim(session), lambda _: work, lambda _: sessions.release(session))


def check_owner(owner: object) -> None:
    """An empty owner is most likely a missing header, so it must not pass for a name."""
    if not isinstance(owner, str | None):
        raise TypeError(f"owner must be a str, not {owner!r:.60}")
    if owner is not None and (
        len(owner) > MAX_OWNER or not owner.isprintable() or not owner.strip()
    ):
        raise ValueError(f"an owner is 1 to {MAX_OWNER} printable characters, not {owner!r:.60}")


class _Operator(str):
    """The default of `owner`, with which any session may be named."""

    def __repr__(self) -> str:
        return "the operator"


OPERATOR: str = _Operator()
"""The default of `owner`, with which any session may be named."""


def owner_of(given: str) -> str | None:
    """Check a caller's `owner`, and give None for `OPERATOR`. None itself is refused."""
    if given is None:
        raise TypeError("owner is None: refuse a caller who has no name, or leave owner= out")
    check_owner(owner := None if isinstance(given, _Operator) else given)
    return owner


def owned(session: str, owner: str | None) -> Effect[SessionInfo, StoreError]:
    """Give the session, if it is `owner`'s. None is the operator, who may name any session."""
    check_owner(owner)
    return _owned(session, owner)


@effect
def _owned(session: str, owner: str | None) -> Do[SessionInfo, StoreError]:
    info = yield from catch(SessionNotFound)(service(Store).find(session))
    if isinstance(info, SessionNotFound) or owner not in (None, info.owner):
        raise SessionNotFound.of(session)
    return info


def main_only(info: SessionInfo) -> Effect[None, StoreError]:
    """Fail for a subagent's session, which is only ever changed through its root."""
    problem = f"{info.id} is a subagent's session: use its root, {info.root}"
    return fail(StoreError(problem, session=info.id)) if info.is_subagents else succeed(None)


@effect
def is_answered(*questions: Question) -> Do[bool, StoreError]:
    """Whether any of these questions of open calls has had its answer."""
    for question in questions:
        view = yield from catch(SessionNotFound)(service(Sessions).view(question.session))
        calls = () if isinstance(view, SessionNotFound) else view.calls
        if any(given.question == question for each in calls for given in each.answers):
            return True
    return False
