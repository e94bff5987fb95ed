"""Running the calls of one reply.

Every call gets exactly one result. A call is judged before it runs, marked before it runs unless
it is safe to repeat, and stored as soon as it ends. No call's error touches its siblings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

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
from effectagent.kernel import Do, attempt, catch, effect, gather, shield
from effectagent.kernel.effects import Failed
from effectagent.rules.permissions import is_denied, verdict
from effectagent.rules.replies import result_id
from effectagent.services import Approval, Events, Sessions, ToolContext, ToolOutput, Tools

INTERRUPTED = (
    "Interrupted: this call was running when the run stopped, and may or may not have taken "
    "effect, or may still be running. Check before you repeat it."
)
Objection: TypeAlias = Question | ToolError | None
_tool_error = catch(ToolError)


@frozen
class Calls:
    tools: Tools
    sessions: Sessions
    approval: Approval
    events: Events

    @effect
    def settle(self, view: View, fresh: bool = False) -> Do[Paused | None, RunError]:
        """Give each open call a result, or say what the rest are waiting for.

        `fresh` says that the reply has only just come, so none of its calls can have run.
        """
        for batch in _batches(view):
            pauses: list[Paused | None] = []
            allowed = []
            for open_call in batch:  # One at a time, so that a person gets one question at a time.
                context = ToolContext(view, open_call.key)
                objection: Objection = (
                    ToolError(INTERRUPTED)
                    if open_call.started and not fresh
                    else (yield from self._judge(open_call, context))
                )
                if objection is None:
                    allowed.append((open_call, context))
                elif isinstance(objection, Question):
                    pauses.append(Paused("", (objection,)))
                else:
                    yield from self._store(view, open_call, _failure(objection))
            if len(allowed) == 1:  # Nearly always, and it needs no join.
                pauses.append((yield from self._run(*allowed[0])))
            else:
                runs = [effect(self._run)(*each) for each in allowed]
                pauses += yield from gather(runs, view.profile.concurrency)
            if any(pauses):
                return _merge(view.info.id, [paused for paused in pauses if paused])
        return None

    def _judge(self, open_call: OpenCall, context: ToolContext) -> Do[Objection, RunError]:
        """Why the call may not run, or the question that it waits on. None if it may."""
        view, call = context.view, open_call.call
        rules = view.profile.rules
        if call.name not in view.briefing.by_name:
            if is_denied(rules, call.name):
                return ToolError(f"Permission denied: a rule forbids {call.name}. Do without it.")
            names = ", ".join(view.briefing.by_name) or "none"
            return ToolError(f"There is no tool named {call.name!r}. Your tools: {names}.")
        accesses = yield from _tool_error(self.tools.needs(call, context))
        if isinstance(accesses, ToolError):
            return accesses
        doubts = []
        for access in accesses:
            action = verdict(rules, access)
            if action == "deny":
                return ToolError(f"Permission denied: a rule forbids `{access}`. Do without it.")
            if action == "ask":
                doubts.append(access)
        if doubts:
            grants = (yield from self.sessions.view(view.info.root)).grants
            doubts = [access for access in doubts if access not in grants]
        if not doubts:
            return None
        question = Question(view.info.id, open_call.key, view.profile.name, call, tuple(doubts))
        return (yield from self._consult(open_call, question, view))

    def _consult(
        self, open_call: OpenCall, question: Question, view: View
    ) -> Do[Objection, RunError]:
        # A stored answer holds only for what was asked: a symlink may have moved since.
        asked = open_call.question and set(question.accesses) <= set(open_call.question.accesses)
        decision = (asked and open_call.decision) or (yield from self.approval.ask(question))
        if decision == "pause":
            if not asked:
                entry = {f"q{question.key}-{view.length}": Asked(question)}
                yield from self.sessions.append(question.session, entry)
            return question
        if decision == "always":
            grant = {
                f"g{question.key}-{view.length}-{question.session}": Granted(question.accesses)
            }
            yield from self.sessions.append(view.info.root, grant)
        if decision in ("once", "always"):
            return None
        return ToolError(f"Permission denied: `{question}` needs approval, which was not given.")

    def _run(self, open_call: OpenCall, context: ToolContext) -> Do[Paused | None, RunError]:
        view, key, call = context.view, open_call.key, open_call.call
        if not (open_call.started or view.briefing.by_name[call.name].repeatable):
            yield from self.sessions.append(view.info.id, {f"s{key}": Started(key)})
        yield self.events.emit(ToolStarted(view.source, call))
        try:
            output: ToolOutput = yield self.tools.run(call, context)  # type: ignore[misc]
        except Failed as failed:
            if isinstance(failed.error, Paused):
                return failed.error
            if not isinstance(failed.error, ToolError):
                raise
            output = _failure(failed.error)
        yield from self._store(view, open_call, output)
        return None

    def _store(self, view: View, open_call: OpenCall, output: ToolOutput) -> Do[None, RunError]:
        key, call = open_call.key, open_call.call
        text = output.text if output.text.strip() else "(no text)"
        result = ToolResult(call.id, call.name, text, output.is_error, output.images)
        entry = Returned(key, result, output.pins, output.protected, output.usage)
        write = self.sessions.append(view.info.id, {result_id(key): entry})
        try:
            yield write
        except (Exception, Failed, GeneratorExit):
            raise
        except BaseException:
            # Cancelled, but the work is done. Writes can be repeated, so only now pay for a shield.
            yield attempt(shield(write))
            raise
        yield self.events.emit(ToolFinished(view.source, call, result))


def _failure(error: ToolError) -> ToolOutput:
    return ToolOutput(error.message, is_error=True)


def _batches(view: View) -> list[list[OpenCall]]:
    """The open calls in order. Neighbours that allow it share a batch."""
    batches: list[list[OpenCall]] = []
    joinable = False
    for open_call in view.calls:
        if open_call.result is None:
            spec = view.briefing.by_name.get(open_call.call.name)
            concurrent = spec is None or spec.concurrent
            if not (joinable and concurrent):
                batches.append([])
            batches[-1].append(open_call)
            joinable = concurrent
    return batches


def _merge(session: str, pauses: Sequence[Paused]) -> Paused:
    questions = tuple(question for paused in pauses for question in paused.questions)
    children = tuple(child for paused in pauses for child in paused.children)
    waits = f"approval of {'; '.join(map(str, questions))}" if questions else "subagents"
    return Paused(f"waiting for {waits}", questions, children, session=session)
