"""What an answer to a question means, and what it goes on allowing."""

import json
from collections.abc import Iterable, Sequence

from attrs import evolve

from effectagent.core.run.permissions import verdict
from effectagent.domain import (
    Access,
    Approve,
    Question,
    Record,
    Refuse,
    Rule,
    Ruling,
    Supply,
    ToolCall,
    ToolResult,
    View,
)
from effectagent.domain.log import Answered, Asked, Granted, Returned, Started
from effectagent.domain.messages import CAUTION
from effectagent.domain.questions import exactly, wholes
from effectagent.domain.view import Given, OpenCall


def is_yes(ruling: object) -> bool:
    return ruling in ("once", "always") or isinstance(ruling, Approve)


def plainest(ruling: Ruling) -> Ruling:
    """One spelling for each answer, so that the same answer given twice is seen to be."""
    return "once" if ruling == Approve() else "no" if ruling == Refuse() else ruling


def misfit(question: Question, ruling: Ruling) -> str | None:
    """Why `ruling` is not the kind of answer that the question takes."""
    if question.schema is None and isinstance(ruling, Supply):
        return f"`{question}` waits for approval: answer it with Approve or Refuse"
    if question.schema is not None and is_yes(ruling) and not question.approvable:
        return f"`{question}` waits for a value: answer it with Supply or Refuse"
    return None


def grant_of(question: Question, ruling: Ruling) -> Granted | None:
    """What an answer allows for the rest of the session."""
    if ruling == "always":
        return Granted(tuple(wholes(question.accesses, question.call)))
    if isinstance(ruling, Approve) and ruling.allow:
        return Granted((), tuple(Rule.parse(text, "allow") for text in ruling.allow))
    return None


def is_granted(grants: Iterable[Granted], call: ToolCall, access: Access) -> bool:
    """Whether earlier answers cover this access of the call."""
    return any(
        not wholes([access], call).keys().isdisjoint(grant.accesses)
        or verdict([grant.rules], evolve(access, default="ask")) == "allow"
        for grant in grants
    )


def unapproved(open_call: OpenCall, call: ToolCall, doubts: Sequence[Access]) -> Sequence[Access]:
    """An answer holds only for what was asked, since a symlink may have moved since.

    One who edits the arguments approves of the new targets too, but not of a new kind of risk.
    """
    for given in (each for each in open_call.answers if is_yes(each.ruling)):
        question = given.question
        if (edit := edited(question.call, given.ruling)) is None:
            asked = {exactly(each, question.call) for each in question.accesses}
            doubts = [each for each in doubts if exactly(each, call) not in asked]
        elif edit == call:
            risks = {(each.tool, each.guard) for each in question.accesses}
            doubts = [each for each in doubts if (each.tool, each.guard) not in risks]
    return doubts


def is_repeat(view: View, call: ToolCall) -> bool:
    """Whether the same call has had an unknown outcome, and has not run since."""
    return exactly(Access(call.name), call) in view.unsure


def with_outcome(view: View, ended: OpenCall, result: ToolResult) -> frozenset[Access]:
    """The calls whose outcome is unknown. What a tool did to the workspace can be looked at."""
    spec, call = ended.spec, exactly(Access(ended.call.name), ended.call)
    if not (result.is_error and result.text.endswith(CAUTION)):
        return view.unsure - {call} if ended.started else view.unsure
    is_safe = spec and (spec.repeatable or spec.read_only or spec.local)
    return view.unsure if is_safe else view.unsure | {call}


def edited(call: ToolCall, ruling: Ruling) -> ToolCall | None:
    """The call as a person has changed it, if they have."""
    if not isinstance(ruling, Approve) or ruling.arguments is None:
        return None
    return evolve(call, arguments=json.dumps(ruling.arguments, ensure_ascii=False))


def with_answer(open_call: OpenCall, entry: Answered, session: str) -> OpenCall:
    """An answer counts only while its question is open, or if it brings its question along."""
    question = entry.question or open_call.question
    if question is None or question.number != entry.number or open_call.result:
        return open_call
    call = open_call.call
    return evolve(
        open_call,
        call=(question.call == call and edited(call, entry.decision)) or call,
        question=None,
        asked=max(open_call.asked, entry.number + 1),
        answers=(*open_call.answers, Given(evolve(question, session=session), entry.decision)),
    )


def edit_note(open_call: OpenCall) -> str:
    """The model's own words stay as they were, so its result says what really ran."""
    for each in reversed(open_call.answers):
        if edited(each.question.call, each.ruling) == open_call.call:
            who = each.question.message or "A person"
            return f"[{who} changed the arguments to {open_call.call.arguments}]\n"
    return ""


def refusal_of(open_call: OpenCall, call: ToolCall) -> str | None:
    """What to tell the model, if a person has refused the call."""
    for given in open_call.answers:
        question = given.question
        if question.call == call and question.schema is None and not is_yes(given.ruling):
            return denial(question.accesses) + because(given.ruling)
    return None


def denial(accesses: Iterable[Access]) -> str:
    what = "; ".join(dict.fromkeys(map(str, accesses)))
    return f"Permission denied: `{what}` needs approval, which was not given."


def because(ruling: Ruling) -> str:
    reason = ruling.reason.strip() if isinstance(ruling, Refuse) else ""
    return reason and f" The reason: {reason}"


def standing(question: Question, records: Iterable[Record], is_open: bool) -> Ruling | None:
    """The answer that `records` give the question: the first one that came while it was open."""
    for entry in (record.entry for record in records):
        if isinstance(entry, Asked) and entry.question.key == question.key:
            is_open = evolve(entry.question, session=question.session) == question
        elif isinstance(entry, Started | Returned) and entry.key == question.key:
            is_open = False
        elif isinstance(entry, Answered) and entry.key == question.key:
            if is_open and entry.number == question.number:
                return entry.decision
            is_open = is_open and entry.question is None
    return None


def waiting_for(questions: Sequence[Question]) -> str:
    """Why a run is paused."""
    kind = "approval of" if all(each.schema is None for each in questions) else "an answer to"
    return "waiting for " + (
        f"{kind} {'; '.join(map(str, questions))}" if questions else "subagents"
    )
