"""Running the calls of one reply.

Every call gets exactly one result. A call is judged before it runs, marked before it runs unless
it is safe to repeat, and stored as soon as it ends. No call's error touches its siblings.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from attrs import frozen

from effectagent.domain import (
    Paused,
    Question,
    RunError,
    ToolError,
    ToolFinished,
    ToolResult,
    ToolStarted,
    View,
)
from effectagent.domain.log import Asked, Granted, Returned, Started
from effectagent.domain.view import OpenCall
from effectagent.kernel import Do, Effect, catch, effect, gather, shield
from effectagent.kernel.effects import Failed
from effectagent.rules.permissions import is_denied, verdict
from effectagent.rules.replies import result_id
from effectagent.services import Approval, Events, Sessions, ToolContext, ToolOutput, Tools

INTERRUPTED = (
    "Interrupted: this call was running when the run stopped, and may or may not have taken "
    "effect. Check before you repeat it."
)
_tool_error = catch(ToolError)


@frozen
class Calls:
    tools: Tools
    sessions: Sessions
    approval: Approval
    events: Events

    @effect
    def settle(self, view: View) -> Do[Paused | None, RunError]:
        """Give each open call a result, or say what the rest are waiting for."""
        for batch in _batches(view):
            pauses: list[Paused] = []
            runs: list[Effect[Paused | None, RunError]] = []
            for open_call in batch:  # One at a time, so that a person gets one question at a time.
                context = ToolContext(view, open_call.key)
                objection = yield from self._judge(open_call, context)
                if isinstance(objection, Question):
                    pauses.append(Paused("", (objection,)))
                elif objection:
                    yield from self._store(view, open_call, ToolOutput(objection, is_error=True))
                else:
                    runs.append(self._run(open_call, context))
            if len(runs) == 1:  # Nearly always, and it needs no join.
                outcomes = [(yield from runs[0])]
            else:
                outcomes = yield from gather(runs, view.profile.concurrency)
            if pauses := pauses + [paused for paused in outcomes if paused]:
                return _merge(view.info.id, pauses)
        return None

    def _judge(self, open_call: OpenCall, context: ToolContext) -> Do[Question | str, RunError]:
        """Why the call may not run, or the question that it waits on. Empty if it may."""
        view, call = context.view, open_call.call
        rules = view.profile.rules
        if open_call.started:
            return INTERRUPTED
        if call.name not in view.briefing.by_name:
            if is_denied(rules, call.name):
                return f"Permission denied: a rule forbids {call.name}. Do without it."
            names = ", ".join(view.briefing.by_name) or "none"
            return f"There is no tool named {call.name!r}. Your tools: {names}."
        accesses = yield from _tool_error(self.tools.needs(call, context))
        if isinstance(accesses, ToolError):
            return accesses.message or "The call is not valid."
        doubts = []
        for access in accesses:
            action = verdict(rules, access)
            if action == "deny":
                return f"Permission denied: a rule forbids `{access}`. Do without it."
            if action == "ask":
                doubts.append(access)
        if doubts:
            grants = (yield from self.sessions.view(view.info.root)).grants
            doubts = [access for access in doubts if access not in grants]
        if not doubts:
            return ""
        question = Question(view.info.id, open_call.key, view.profile.name, call, tuple(doubts))
        return (yield from self._consult(open_call, question, view))

    def _consult(
        self, open_call: OpenCall, question: Question, view: View
    ) -> Do[Question | str, RunError]:
        # A stored answer holds only for what was asked: a symlink may have moved since.
        asked = open_call.question and set(question.accesses) <= set(open_call.question.accesses)
        decision = (asked and open_call.decision) or (yield from self.approval.ask(question))
        if decision == "pause":
            if not asked:
                entry = {f"q{question.key}-{view.length}": Asked(question)}
                yield from self.sessions.append(question.session, entry)
            return question
        if decision == "always":
            grant = {f"g{question.key}-{question.session}": Granted(question.accesses)}
            yield from self.sessions.append(view.info.root, grant)
        if decision in ("once", "always"):
            return ""
        return f"Permission denied: `{question}` needs approval, which was not given."

    @effect
    def _run(self, open_call: OpenCall, context: ToolContext) -> Do[Paused | None, RunError]:
        view, key, call = context.view, open_call.key, open_call.call
        if not view.briefing.by_name[call.name].repeatable:
            yield from self.sessions.append(view.info.id, {f"s{key}": Started(key)})
        yield from self.events.emit(ToolStarted(view.source, call))
        try:
            output = yield from self.tools.run(call, context)  # type: ignore[misc]
        except Failed as failed:
            if isinstance(failed.error, Paused):
                return failed.error
            if not isinstance(failed.error, ToolError):
                raise
            output = ToolOutput(failed.error.message, is_error=True)
        yield from shield(self._store(view, open_call, output))
        return None

    @effect
    def _store(self, view: View, open_call: OpenCall, output: ToolOutput) -> Do[None, RunError]:
        key, call = open_call.key, open_call.call
        text = output.text if output.text.strip() else "(no text)"
        result = ToolResult(call.id, call.name, text, output.is_error, output.images)
        entry = Returned(key, result, output.pins, output.protected, output.usage)
        yield from self.sessions.append(view.info.id, {result_id(key): entry})
        yield from self.events.emit(ToolFinished(view.source, call, result))


def _batches(view: View) -> Iterator[list[OpenCall]]:
    """The open calls in order. Neighbours that allow it share a batch."""
    batch: list[OpenCall] = []
    for open_call in view.calls:
        if open_call.result is None:
            spec = view.briefing.by_name.get(open_call.call.name)
            if spec is None or spec.concurrent:
                batch.append(open_call)
            else:
                yield from (batch, [open_call])
                batch = []
    yield batch


def _merge(session: str, pauses: Sequence[Paused]) -> Paused:
    questions = tuple(question for paused in pauses for question in paused.questions)
    children = tuple(child for paused in pauses for child in paused.children)
    waits = f"approval of {'; '.join(map(str, questions))}" if questions else "subagents"
    return Paused(f"waiting for {waits}", questions, children, session=session)
