"""A limit on what a session and all below it may spend."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from attrs import Factory, define

from effectagent import kernel
from effectagent.domain import Answer, BudgetExceeded, ModelRequest, Reply, StoreError, View
from effectagent.kernel import Clock, Do, Interpreter, Layer, around, provide, service
from effectagent.services import Loop, Model, Sessions, Store, ToolContext

_SMALL_TREE = 16  # Sessions. Such a tree is read again before every call.
_SECONDS_A_SESSION = 0.01  # Between two readings of a larger one.
_TREES_KEPT = 1000
_store, _clock = service(Store), service(Clock)


def budget(*, tokens: int | None = None, dollars: float | None = None) -> Layer:
    """Refuse further model calls once a session's tree has spent this much, over all its runs.

    The tree holds its subagents, and the agents that its tools or its workflow ask. The sums come
    from the logs, so they hold across restarts and machines. Calls that are under way finish, so
    the total can end above the limit by one call for each running agent. In a large tree, what
    other machines spend counts a second late for each 100 sessions. Replies that report no usage
    are estimated, and priced like the rest.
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

    @around(Model.complete)
    def checking(inner: Model, request: ModelRequest) -> Do[Reply, Any]:
        root = request.source.root
        for tree in (yield from _tree(root)).payers() if root else ():
            if problem := exceeded(tree.spent):
                raise BudgetExceeded(problem)
        return (yield from inner.complete(request))

    return Interpreter(provide(_Ledger).using(lambda: _Ledger()), _noting, _hosting, checking)


@define(eq=False)
class _Tree:
    created: float
    sessions: dict[str, tuple[int, dict[str, Any]]] = Factory(dict)  # Each one's length and share.
    spent: Counter[str] = Factory(Counter)
    host: "_Tree | None" = None  # The tree whose tool or step is asking this one.
    is_reading: bool = False
    stale: float = 0  # When to look for what other processes have added.

    def payers(self) -> "list[_Tree]":
        return [self, *(self.host.payers() if self.host else ())]

    def note(self, view: View) -> None:
        length, old = self.sessions.get(view.info.id, (0, {}))
        if view.length > length:
            usage, priced = view.spent, view.spent.cost is not None
            share = {"reported": usage.total, "estimated": view.unreported, "cost": usage.cost or 0}
            share |= {"priced": priced, "unpriced": 0 if priced else usage.total}
            for tree in self.payers():
                tree.spent.update({name: value - old.get(name, 0) for name, value in share.items()})
            self.sessions[view.info.id] = view.length, share


class _Ledger(dict[str, _Tree]):
    """Running sums by root, so that a model call does not read every session of its tree."""


def _tree(root: str) -> Do[_Tree, StoreError]:
    created = (yield from _store.find(root)).created  # An id can be used again.
    trees: _Ledger = yield kernel.provided(_Ledger)
    tree = trees.pop(root, None)
    tree = trees[root] = tree if tree and tree.created == created else _Tree(created)
    if len(trees) > _TREES_KEPT:
        del trees[next(iter(trees))]
    while tree.is_reading:  # Or each of many agents that start together would read it all.
        yield from service(kernel.Scheduler).sleep(_SECONDS_A_SESSION)
    if (yield from _clock.now()) >= tree.stale:
        tree.is_reading = True
        try:
            for info in (infos := (yield from _store.sessions(root))):
                length, _ = tree.sessions.get(info.id, (0, None))
                if not length or (yield from _store.read(info.id, length, 1)):
                    tree.note((yield from service(Sessions).view(info.id)))
        finally:
            tree.is_reading = False
        if len(infos) > _SMALL_TREE:
            tree.stale = (yield from _clock.now()) + len(infos) * _SECONDS_A_SESSION
    return tree


@around(Sessions.append)
def _noting(inner: Sessions, session: str, entries: Any) -> Do[View, Any]:
    view = yield from inner.append(session, entries)
    if tree := (yield kernel.provided(_Ledger)).get(view.info.root):
        tree.note(view)
    return view


@around(Loop.run)
def _hosting(inner: Loop, session: str, opening: Any = None) -> Do[Answer, Any]:
    """A named session that a call asks is a tree of its own. Its caller pays when the run ends."""
    caller = getattr((yield from kernel.placed(kernel.succeed)), "scope", None)
    above = caller.view.info.root if isinstance(caller, ToolContext) else None
    if not above or above == (root := (yield from _store.find(session)).root):
        return (yield from inner.run(session, opening))
    host, guest = (yield from _tree(above)), (yield from _tree(root))
    if guest.host or guest in host.payers():  # It is at work already, so this fails as busy.
        return (yield from inner.run(session, opening))
    guest.host, before = host, guest.spent.copy()
    try:
        return (yield from inner.run(session, opening))
    finally:
        guest.host = None
        for tree in host.payers():
            tree.spent.subtract(guest.spent - before)
