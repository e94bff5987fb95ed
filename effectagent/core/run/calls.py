"""Running the calls of one reply.

Every call gets exactly one result. A call is judged before it runs, marked before it runs, and
stored as soon as it ends. One that a crash cut off runs again only if its tool says that it may.
No call's error touches its siblings.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from effectagent.core.run import questions as approvals
from effectagent.core.run.containment import contained, is_output, without_keys
from effectagent.core.run.judging import call_at, judge
from effectagent.core.run.replies import result_id
from effectagent.core.session.rulings import waiting_for
from effectagent.domain import Paused, Question, RunError, StoreError, ToolError, ToolResult, View
from effectagent.domain.errors import Waiting
from effectagent.domain.log import Returned, Sound, Started, Suspended
from effectagent.domain.view import OpenCall
from effectagent.kernel import Do, Effect, attempt, effect, gather, service, shield, within
from effectagent.services import (
    Background,
    Secrets,
    Sessions,
    Store,
    ToolContext,
    ToolOutput,
    Tools,
    is_answered,
)

INTERRUPTED = (
    "Interrupted: this call was running when the run stopped, and may or may not have taken "
    "effect, or may still be running. Check before you repeat it."
)
_sessions, _secrets = service(Sessions), service(Secrets)
_SYNC = service(Store).sync()


def settle(tools: Tools, view: View, *, fresh: bool = False) -> Do[Paused | None, RunError]:
    """Give each open call a result, or say what the rest are waiting for.

    `fresh` says that the reply has only just come, so none of its calls can have run.
    """
    for batch in _batches(view):
        pauses: list[Paused | None] = []
        allowed = []
        for open_call in batch:  # One at a time, so that a person gets one question at a time.
            context = ToolContext(view, open_call.key)
            judged = (
                ToolError(INTERRUPTED)
                if not fresh and was_cut_off(open_call)
                else (yield from judge(open_call, context))
            )
            if judged is context:
                allowed.append((open_call, context))
            elif isinstance(judged, ToolContext):
                allowed.append((call_at(judged.view, open_call.key) or open_call, judged))
            elif isinstance(judged, Question):
                pauses.append(Paused("", (judged,)))
            else:
                yield from _store(view, open_call, _failure(judged))
        if len(allowed) == 1:  # Nearly always, and it needs no join.
            pauses.append((yield from _run(tools, *allowed[0])))
        else:
            runs = [effect(_run)(tools, *each) for each in allowed]
            pauses += yield from gather(runs, view.profile.concurrency)
        if any(pauses):
            return (yield from suspend(view.info.id, [paused for paused in pauses if paused]))
    return None


def was_cut_off(open_call: OpenCall) -> bool:
    """Whether the call may have run already, and must not run twice."""
    return open_call.started and not (open_call.spec and open_call.spec.repeatable)


def _run(tools: Tools, open_call: OpenCall, context: ToolContext) -> Do[Paused | None, RunError]:
    view, key, call = context.view, open_call.key, open_call.call
    if not open_call.started or view.turn.paused:  # The mark also shows that a pause is over.
        yield from _sessions.append(view.info.id, Sound({f"s{key}-{view.length}": Started(key)}))
    if not (open_call.spec and open_call.spec.repeatable):
        yield from _SYNC
    try:
        output = yield from contained(
            within(context, tools.run(call, context)), call.name, RunError
        )
    except Waiting as waiting:
        return Paused("", ((yield from approvals.post(waiting.questions[0], view)),))
    except Paused as paused:
        return paused.with_traceback(None)
    if isinstance(output, ToolError):
        output = _failure(output)
    elif not is_output(output):
        output = _failure(
            ToolError(f"The tool gave {output!r:.100}, which is no valid ToolOutput.")
        )
    yield from _store(view, open_call, output)
    return None


def _store(view: View, open_call: OpenCall, output: ToolOutput) -> Do[None, RunError]:
    try:
        secrets = yield from _secrets.known()
        yield from _write(view, open_call, output, secrets)
    except (Exception, GeneratorExit):
        raise
    except BaseException:
        # Cancelled, but the work is done. Writes can be repeated, so only now pay for a shield.
        yield from attempt(shield(_secrets.known().bind(partial(_write, view, open_call, output))))
        raise


def _write(
    view: View, open_call: OpenCall, output: ToolOutput, secrets: Sequence[str]
) -> Effect[View, StoreError]:
    key, call = open_call.key, open_call.call
    output = without_keys(output, secrets)  # A layer may have answered in the tool's place.
    text = output.text if output.text.strip() else "(no text)"
    result = ToolResult(call.id, call.name, text, output.is_error, output.images)
    entry = Returned(key, result, output.pins, output.protected, output.usage)
    return _sessions.append(view.info.id, Sound({result_id(key): entry}))


def _failure(error: ToolError) -> ToolOutput:
    return ToolOutput(str(error.message), is_error=True)


def _batches(view: View) -> list[list[OpenCall]]:
    """The open calls in order. Neighbours that allow it share a batch."""
    batches: list[list[OpenCall]] = []
    joinable = False
    for open_call in view.turn.calls:
        if open_call.result is None:
            concurrent = open_call.spec is None or open_call.spec.concurrent
            if not (joinable and concurrent):
                batches.append([])
            batches[-1].append(open_call)
            joinable = concurrent
    return batches


def suspend(session: str, pauses: Sequence[Paused]) -> Do[Paused | None, RunError]:
    """Stop the run for these pauses. None says that it can go on after all."""
    view = yield from _sessions.view(session)
    if view.jobs and not (pauses := (yield from service(Background).rest(view, pauses))):
        return None
    questions = tuple(question for paused in pauses for question in paused.questions)
    children = tuple(child for paused in pauses for child in paused.children)
    # A pause with no question is for a subagent that works elsewhere, so the run has not stopped.
    stopped = questions and all(paused.questions for paused in pauses)
    if stopped and (view := (yield from _sessions.view(session))).turn.paused != questions:
        yield from _sessions.append(session, {f"pause{view.length}": Suspended(session, questions)})
    for question in questions:  # Whoever answered it while other calls ran could not resume.
        if (yield from is_answered(question)):
            return None
    return Paused(waiting_for(questions), questions, children, session=session)
