"""Whether a call may run: by the rules, and then by a person.

`Tools.needs` may say more of what a call does, but never less than that it is a call of that tool.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from attrs import evolve

from effectagent.core.run import questions as approvals
from effectagent.core.run.containment import contained
from effectagent.core.run.permissions import FAMILIES, is_denied, verdict
from effectagent.core.session.clipping import copies_stand_in
from effectagent.core.session.rulings import denial, is_approved, is_granted, refusal_of
from effectagent.domain import Access, Question, RunError, ToolCall, ToolError, View
from effectagent.domain.view import OpenCall
from effectagent.kernel import Do, service
from effectagent.services import Sessions, ToolContext, Tools

Objection: TypeAlias = Question | ToolError | None
"""Why a call may not run, or the question that it waits on. None if it may run."""

_tools, _sessions = service(Tools), service(Sessions)


def judge(
    open_call: OpenCall, context: ToolContext
) -> Do[ToolContext | Question | ToolError, RunError]:
    """Judge an open call. If it may run, give the context whose view holds it as it will run."""
    view, call = context.view, open_call.call
    if open_call.spec is None and not is_denied(view.profile.rules, call.name):
        names = ", ".join(view.briefing.by_name) or "none"
        return ToolError(f"There is no tool named {call.name!r}. Your tools: {names}.")
    if copies_stand_in(call.arguments):
        return ToolError("An argument is only a note on hidden text. Give the real text instead.")
    doubts = yield from _doubts(call, context)
    if isinstance(doubts, ToolError):
        return doubts
    if not (doubts or open_call.asked):
        return context

    outcome = yield from _consult(call, doubts, context)
    if not isinstance(outcome, View):
        return outcome
    latest = call_at(outcome, context.key) or open_call
    if latest.call != call:  # A person has edited it.
        return (yield from judge(latest, evolve(context, view=outcome)))
    if latest.question and latest.question.schema is not None:  # Running it would only ask again.
        outcome = yield from approvals.consult(latest.question, outcome)
    return evolve(context, view=outcome) if isinstance(outcome, View) else outcome


def call_at(view: View, key: str) -> OpenCall | None:
    return next((each for each in view.calls if each.key == key), None)


def judge_rewritten(call: ToolCall, context: ToolContext) -> Do[Objection, RunError]:
    """Judge a call that a layer or a tool makes in the place of one that was allowed."""
    doubts = yield from _doubts(call, context)
    if isinstance(doubts, ToolError):
        return doubts
    original = call_at(context.view, context.key)
    if original:  # What was approved for it need not be approved again.
        approved = yield from _doubts(original.call, context)
        doubts = [
            each for each in doubts if isinstance(approved, ToolError) or each not in approved
        ]
    outcome = yield from _consult(call, doubts, context)
    if not isinstance(outcome, View):
        return outcome
    latest = call_at(outcome, context.key)
    if original and latest and latest.call != original.call:
        return ToolError(denial(doubts))
    return None


def _doubts(call: ToolCall, context: ToolContext) -> Do[list[Access] | ToolError, RunError]:
    """What the rules would have a person approve."""
    rules = context.view.profile.rules
    if is_denied(rules, call.name):
        return ToolError(f"Permission denied: a rule forbids {call.name}. Do without it.")
    given = yield from contained(_tools.needs(call, context), call.name)
    accesses = given if isinstance(given, ToolError) else named(call.name, given)
    if isinstance(accesses, ToolError):
        return accesses
    doubts = []
    for access in accesses:
        action = verdict(rules, access)
        if action == "deny":
            return ToolError(f"Permission denied: a rule forbids `{access}`. Do without it.")
        if action == "ask":
            doubts.append(access)
    return doubts


def named(tool: str, given: Any) -> Sequence[Access] | ToolError:
    """Whatever else a tool says that it does, the rules that name the tool apply."""
    if given is by_name(tool):
        return by_name(tool)
    accesses = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    if not all(isinstance(each, Access) for each in accesses):
        return ToolError(f"the `needs` of {tool} must give a list of Access, not {given!r:.60}")
    if any(each.tool == tool for each in accesses):
        return accesses
    extra = [Access(tool, each.target) for each in accesses]
    return [*accesses, *extra] or [Access(tool, family=FAMILIES.get(tool, ""))]


@lru_cache(maxsize=1024)
def by_name(tool: str) -> Sequence[Access]:
    return (Access(tool),)


def _consult(
    call: ToolCall, doubts: Sequence[Access], context: ToolContext
) -> Do[View | Question | ToolError, RunError]:
    """Have a person settle what is still in doubt. A view says that they approved or edited it."""
    view = yield from _sessions.view(context.view.info.id)
    left = yield from _unsettled(call, doubts, context, view)
    if isinstance(left, ToolError) or not left:
        return left if isinstance(left, ToolError) else view
    question = Question(view.info.id, context.key, view.profile.name, call, left)
    outcome = yield from approvals.consult(question, view)
    if isinstance(outcome, Question):
        return (yield from approvals.post(outcome, view))
    left = yield from _unsettled(call, doubts, context, outcome)
    return left if isinstance(left, ToolError) else ToolError(denial(left)) if left else outcome


def _unsettled(
    call: ToolCall, doubts: Sequence[Access], context: ToolContext, view: View
) -> Do[tuple[Access, ...] | ToolError, RunError]:
    """The doubts that neither an answer in `view` nor a grant has lifted."""
    judged = call_at(context.view, context.key) or OpenCall(context.key, call)
    latest = call_at(view, context.key) or judged
    for given in latest.answers:  # A crash may have come between an answer and its grant.
        yield from approvals.grant(given.question, given.ruling, view.info.root)
    if refusal := refusal_of(latest, call):
        return ToolError(refusal)
    if latest.call != judged.call:  # It is edited, so these doubts are about another call.
        return ()
    grants = (yield from _sessions.view(view.info.root)).grants
    return tuple(
        access
        for access in doubts
        if not (is_approved(latest, call, access) or is_granted(grants, call, access))
    )
