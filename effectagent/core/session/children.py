"""The subagents that a session waits for. A child's id follows from the call that made it."""

from __future__ import annotations

import json
from collections.abc import Iterable

from attrs import frozen

from effectagent.domain import View
from effectagent.domain.view import OpenCall


@frozen
class Delegation:
    """Work that a session has given to a subagent, and that has no result yet.

    Attributes:
        key: The place of the call that gave it.
        started: The call has begun to run.
        background: It is a job, so the call itself has returned.
        after: Where the work starts in the child's log, if the call's own code asked for it.
    """

    key: str
    started: bool
    background: bool = False
    after: int | None = None


def child_id(parent: str, task: str) -> str:
    """Give the id of a subagent's session.

    A task's id means something only under its parent, so nobody can reach another's child.
    """
    return task if task.startswith(f"{parent}/") else f"{parent}/{task}"


def task_of(open_call: OpenCall) -> str | None:
    """The id of the task that a call starts or continues."""
    if not (open_call.spec and open_call.spec.delegates):
        return None
    return str(json.loads(open_call.call.arguments).get("task_id") or f"t{open_call.key}")


def delegations(view: View, started: bool = False) -> dict[str, list[Delegation]]:
    """Give the unfinished work of a session's subagents, by the id of each one's session.

    With `started`, it leaves out the new tasks that have not begun to run.
    """
    found: dict[str, list[Delegation]] = {}
    for job in view.jobs:
        if job.task:
            found[child_id(view.info.id, job.task)] = [Delegation(job.key, True, True)]
    for given in view.delegated:
        found.setdefault(given.child, []).append(Delegation(given.key, True, after=given.after))
    for each in unfinished(view):
        counts = each.started or not started or "task_id" in each.call.arguments
        if counts and (task := task_of(each)):
            work = Delegation(each.key, each.started)
            found.setdefault(child_id(view.info.id, task), []).append(work)
    return found


def unfinished(view: View) -> Iterable[OpenCall]:
    """The calls that have no result, those that were set aside included."""
    return (each for turn in (*view.parked, view.turn) for each in turn.calls if not each.result)
