"""A limit on what a session and all below it may spend."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from attrs import Factory, define

from effectagent.domain import BudgetExceeded, ModelRequest, Reply, StoreError, View
from effectagent.domain.log import Delegated, Entry
from effectagent.kernel import (
    Clock,
    Do,
    Interpreter,
    Layer,
    Scheduler,
    around,
    effect,
    provide,
    service,
)
from effectagent.services import Model, Sessions, Store

_SMALL_TREE = 16  # Sessions. Such a tree is read again before every call.
_SECONDS_A_SESSION = 0.01  # Between two readings of a larger one.
_TREES_KEPT = 1000


def budget(*, tokens: int | None = None, dollars: float | None = None) -> Layer:
    """Refuse further model calls once a session's tree has spent this much, over all its runs.

    The tree holds its subagents, and the agents that its tools or its workflow ask. The sums come
    from the logs, so they hold across restarts and machines. Calls that are under way finish, so
    the total can end above the limit by one call for each running agent, or by one run of an agent
    that is asked with a `session` of its own. In a large tree, what other machines spend counts a
    second late for each 100 sessions. Replies that report no usage are estimated, and priced like
    the rest.
    """

    def exceeded(spent: Mapping[str, float]) -> str:
        total = spent["reported"] + spent["estimated"]
        if tokens is not None and total >= tokens:
            return f"spent {total:,} tokens of a budget of {tokens:,}: raise it to go on"
        if dollars is None:
            return ""
        if total and (spent["unpriced"] or not spent["priced"]):
            return "the model's price is unknown, so no money budget can hold: set one in tokens"
        cost = spent["cost"] * (total / spent["reported"] if spent["reported"] else 1)
        if cost >= dollars:
            return f"spent ${cost:.4f} of a budget of ${dollars:g}: raise it to go on"
        return ""

    def check(root: str) -> Do[None, Any]:
        if problem := exceeded((yield from service(_Ledger).spent(root))):
            raise BudgetExceeded(problem)

    @around(Sessions.append)
    def noting(inner: Sessions, session: str, entries: Mapping[str, Entry]) -> Do[View, Any]:
        view = yield from inner.append(session, entries)
        yield from service(_Ledger).note(view)
        # A named session that a call asks is a tree of its own, which is paid for when it ends.
        for entry in entries.values():
            if isinstance(entry, Delegated) and not entry.child.startswith(f"{session}/t"):
                yield from check(view.info.root)
        return view

    @around(Model.complete)
    def checking(inner: Model, request: ModelRequest) -> Do[Reply, Any]:
        if root := request.source.root:
            yield from check(root)
        return (yield from inner.complete(request))

    return Interpreter(provide(_Ledger).using(_Ledger), noting, checking)


@define
class _Tree:
    created: float
    sessions: dict[str, tuple[int, dict[str, Any]]] = Factory(dict)  # Each one's length and share.
    spent: Counter[str] = Factory(Counter)
    is_reading: bool = False
    stale: float = 0  # When to look for what other processes have added.

    def note(self, view: View) -> None:
        length, old = self.sessions.get(view.info.id, (0, {}))
        if view.length > length:
            usage, priced = view.spent, view.spent.cost is not None
            share = {"reported": usage.total, "estimated": view.unreported, "cost": usage.cost or 0}
            share |= {"priced": priced, "unpriced": 0 if priced else usage.total}
            self.spent.update({name: value - old.get(name, 0) for name, value in share.items()})
            self.sessions[view.info.id] = view.length, share

    def read(self, root: str) -> Do[None, StoreError]:
        infos = yield from service(Store).sessions(root)
        for info in infos:
            length, _ = self.sessions.get(info.id, (0, None))
            if not length or (yield from service(Store).read(info.id, length, 1)):
                self.note((yield from service(Sessions).view(info.id)))
        if len(infos) > _SMALL_TREE:
            self.stale = (yield from service(Clock).now()) + len(infos) * _SECONDS_A_SESSION


class _Ledger:
    """Running sums, so that a model call does not read every session of its tree."""

    def __init__(self) -> None:
        self._trees: dict[str, _Tree] = {}

    @effect
    def note(self, view: View) -> None:
        if tree := self._trees.get(view.info.root):
            tree.note(view)

    @effect
    def spent(self, root: str) -> Do[Mapping[str, float], StoreError]:
        created = (yield from service(Store).find(root)).created  # An id can be used again.
        tree = self._trees.pop(root, None)
        tree = self._trees[root] = tree if tree and tree.created == created else _Tree(created)
        if len(self._trees) > _TREES_KEPT:
            del self._trees[next(iter(self._trees))]
        while tree.is_reading:  # Or each of many agents that start together would read it all.
            yield from service(Scheduler).sleep(_SECONDS_A_SESSION)
        if (yield from service(Clock).now()) >= tree.stale:
            tree.is_reading = True
            try:
                yield from tree.read(root)
            finally:
                tree.is_reading = False
        return tree.spent
