"""Whether a call may run: by the rules, and then by a person.

`Tools.needs` may say more of what a call does, but never less than that it is a call of that tool.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from effectagent.agent.containment import contained
from effectagent.domain import Access, Question, RunError, ToolCall, ToolError, View
from effectagent.domain.log import Asked, Granted
from effectagent.domain.view import OpenCall
from effectagent.kernel import Do, service
from effectagent.rules.permissions import FAMILIES, is_denied, verdict
from effectagent.services import Approval, Sessions, ToolContext, Tools

Objection: TypeAlias = Question | ToolError | None
"""Why a call may not run, or the question that it waits on. None if it may run."""

_tools, _sessions = service(Tools), service(Sessions)


def judge(open_call: OpenCall, context: ToolContext) -> Do[Objection, RunError]:
    """Judge a call as the model made it."""
    view, call = context.view, open_call.call
    if open_call.spec is None and not is_denied(view.profile.rules, call.name):
        names = ", ".join(view.briefing.by_name) or "none"
        return ToolError(f"There is no tool named {call.name!r}. Your tools: {names}.")
    doubts = yield from _doubts(call, context)
    if isinstance(doubts, ToolError):
        return doubts
    return (yield from _consult(open_call, call, doubts, view)) if doubts else None


def judge_rewritten(call: ToolCall, context: ToolContext) -> Do[Objection, RunError]:
    """Judge a call that a layer or a tool makes in the place of one that was allowed."""
    doubts = yield from _doubts(call, context)
    if isinstance(doubts, ToolError):
        return doubts
    original = next((each for each in context.view.calls if each.key == context.key), None)
    if original:  # What was approved for it need not be approved again.
        approved = yield from _doubts(original.call, context)
        doubts = [
            each for each in doubts if isinstance(approved, ToolError) or each not in approved
        ]
    return (
        yield from _consult(original or OpenCall(context.key, call), call, doubts, context.view)
    )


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
    open_call: OpenCall, call: ToolCall, doubts: Sequence[Access], view: View
) -> Do[Objection, RunError]:
    settled = open_call.approved + (yield from _sessions.view(view.info.root)).grants
    if not (accesses := tuple(access for access in doubts if access not in settled)):
        return None
    question = Question(view.info.id, open_call.key, view.profile.name, call, accesses)
    # A stored answer holds only for what was asked: a symlink may have moved since.
    asked = open_call.question and set(accesses) <= set(open_call.question.accesses)
    decision = (asked and open_call.decision) or (yield from service(Approval).ask(question))
    if decision == "pause":
        # A mark that the call has started, made since this view, has closed the stored question.
        now = yield from _sessions.view(question.session)
        if not (asked and any(each.key == question.key and each.question for each in now.calls)):
            entry = {f"q{question.key}-{now.length}": Asked(question)}
            yield from _sessions.append(question.session, entry)
        return question
    if decision == "always":
        grant = {f"g{question.key}-{view.length}-{question.session}": Granted(accesses)}
        yield from _sessions.append(view.info.root, grant)
    if decision in ("once", "always"):
        return None
    return ToolError(f"Permission denied: `{question}` needs approval, which was not given.")
