"""A limit on what a session and all its subagents may spend."""

from __future__ import annotations

from typing import Any

from effectagent.domain import BudgetExceeded, ModelError, ModelRequest, Reply, Usage
from effectagent.kernel import Do, Layer, around, fail, service
from effectagent.services import Model, Sessions, Store


def budget(*, tokens: int | None = None, dollars: float | None = None) -> Layer:
    """Refuse further model calls once a session's tree has spent this much, over all its runs.

    The sums come from the logs, so they hold across restarts and machines. Calls that are under
    way finish, so the total can end above the limit by one call for each running agent.
    Replies that report no usage are estimated, and priced like the rest.
    """

    @around(Model.complete)
    def checking(inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
        if request.source.root:
            spent, total = yield from _spent(request.source.root)
            if problem := exceeded(spent, total):
                return (yield from fail(BudgetExceeded(problem)))
        return (yield from inner.complete(request))

    def exceeded(spent: Usage, total: int) -> str:
        if tokens is not None and total >= tokens:
            return f"spent {total:,} tokens of a budget of {tokens:,}: raise it to go on"
        if dollars is None:
            return ""
        if spent.cost is None and total:
            return "the model's price is unknown, so no money budget can hold: set one in tokens"
        cost = (spent.cost or 0) * (total / spent.total if spent.total else 1)
        if cost >= dollars:
            return f"spent ${cost:.4f} of a budget of ${dollars:g}: raise it to go on"
        return ""

    return checking


def _spent(root: str) -> Do[tuple[Usage, int], Any]:
    """The tree's usage, and its tokens with an estimate for the replies that reported none."""
    spent, unreported = Usage(), 0
    for info in (yield from service(Store).sessions(root)):
        view = yield from service(Sessions).view(info.id)
        spent, unreported = spent + view.spent, unreported + view.unreported
    return spent, spent.total + unreported
