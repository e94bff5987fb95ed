"""The life of a call, from judging it to storing its result.

Every call gets exactly one result. A call is judged before it runs, marked before it runs, and
stored as soon as it ends. One that a crash cut off runs again only if its tool says that it may.
No call's error touches its siblings.

`Tools.needs` may say more of what a call does, but never less than that it is a call of that tool.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

from attrs import evolve

from effectagent.core.run import questions as approvals
from effectagent.core.run.containment import contained, is_output, without_keys
from effectagent.core.run.permissions import is_denied, on_arguments, verdict
from effectagent.core.run.replies import result_id
from effectagent.core.session.reader import Reader
from effectagent.core.session.rulings import (
    denial,
    is_granted,
    is_repeat,
    refusal_of,
    unapproved,
    waiting_for,
)
from effectagent.core.session.shrinking import copies_stand_in
from effectagent.domain import (
    Access,
    Paused,
    Question,
    RunError,
    StoreError,
    ToolCall,
    ToolError,
    ToolResult,
    ToolSpec,
    View,
)
from effectagent.domain.errors import Waiting
from effectagent.domain.log import Returned, Sound, Started, Suspended
from effectagent.domain.messages import CAUTION
from effectagent.domain.view import OpenCall
from effectagent.kernel import Do, Effect, attempt, effect, gather, service, shield
from effectagent.kernel.places import Counter, Under
from effectagent.services import (
    Background,
    Catalog,
    Mcp,
    Secrets,
    Sessions,
    Store,
    ToolContext,
    ToolOutput,
    Tools,
    is_answered,
)

_FORBIDDEN = "Permission denied: a rule forbids {}. Do without it."
INTERRUPTED = (
    "Interrupted: this call was running when the run stopped, and may or may not have taken "
    f"effect, or may still be running. {CAUTION}"
)
_AGAIN = "again, though the same call before it may have taken effect"

Objection: TypeAlias = Question | ToolError | None
"""Why a call may not run, or the question that it waits on. None if it may run."""

_NO_PINS: Mapping[str, str] = {}  # One for all, since every result stays in memory.
_tools, _sessions = service(Tools), service(Sessions)
_SYNC, _SECRETS = service(Store).sync(), service(Secrets).known()


def settle(view: View, *, fresh: bool = False, by: str = "") -> Do[Paused | None, RunError]:
    """Give each open call a result, or say what the rest are waiting for.

    `fresh` says that the reply has only just come, so none of its calls can have run.
    """
    for batch in _batches(view, by):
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
                allowed.append((judged.view.turn.call(open_call.key) or open_call, judged))
            elif isinstance(judged, Question):
                pauses.append(Paused("", (judged,)))
            else:
                yield from _store(view, open_call, judged)
        if len(allowed) == 1:  # Nearly always, and it needs no join.
            pauses.append((yield from _run(*allowed[0])))
        else:
            runs = [effect(_run)(*each) for each in allowed]
            pauses += yield from gather(runs, view.profile.concurrency)
        if any(pauses):
            return (yield from suspend(view.info.id, [paused for paused in pauses if paused]))
    return None


def was_cut_off(open_call: OpenCall) -> bool:
    """Whether the call may have run already, and must not run twice."""
    return open_call.started and not (open_call.spec and open_call.spec.repeatable)


def _run(open_call: OpenCall, context: ToolContext) -> Do[Paused | None, RunError]:
    view, now, key, call = context.view, context.view, open_call.key, open_call.call
    if not open_call.started or view.turn.paused:  # The mark also shows that a pause is over.
        now = yield _sessions.append(view.info.id, Sound({f"s{key}-{view.length}": Started(key)}))
    if not (open_call.spec and open_call.spec.repeatable):
        yield _SYNC
    if now.changed is not view.changed or key in now.saw:
        context = evolve(context, view=(yield from seen_by(key, view, now)))
    try:
        output = yield Under(Counter(context), _tools.run(call, context))  # As `within` does.
    except Waiting as waiting:
        return Paused("", ((yield from approvals.post(waiting.questions[0], view)),))
    except Paused as paused:
        return paused.with_traceback(None)
    except BaseException as error:
        output = yield from contained(error, call.name, RunError)
    if not (isinstance(output, ToolError) or is_output(output)):
        output = ToolError(f"The tool gave {output!r:.100}, which is no valid ToolOutput.")
    yield from _store(view, open_call, output)
    return None


def seen_by(key: str, view: View, now: View) -> Do[View, StoreError]:
    """`view` with the states of `now`. A call that has changed one sees them as it first did."""
    then = (yield from Reader(view.info).skip(now.saw[key])) if key in now.saw else now
    return view.but({"state": then.state, "changed": then.changed})


def _store(view: View, open_call: OpenCall, output: ToolOutput | ToolError) -> Do[None, RunError]:
    if isinstance(output, ToolError):
        output = ToolOutput(str(output.message), is_error=True)
    try:
        yield _write(view, open_call, output, (yield _SECRETS))
    except (Exception, GeneratorExit):
        raise
    except BaseException:
        # Cancelled, but the work is done. Writes can be repeated, so only now pay for a shield.
        yield from attempt(shield(_SECRETS.bind(partial(_write, view, open_call, output))))
        raise


def _write(
    view: View, open_call: OpenCall, output: ToolOutput, secrets: Sequence[str]
) -> Effect[View, StoreError]:
    key, call = open_call.key, open_call.call
    output = without_keys(output, secrets)  # A layer may have answered in the tool's place.
    text = output.text if open_call.by or output.text.strip() else "(no text)"  # For a model.
    result = ToolResult(call.id, call.name, text, output.is_error, output.images)
    is_text = output.is_text and bool(open_call.by)
    entry = Returned(key, result, output.pins or _NO_PINS, output.protected, output.usage, is_text)
    return _sessions.append(view.info.id, Sound({result_id(key): entry}))


def _batches(view: View, by: str) -> list[list[OpenCall]]:
    """The open calls in order. Neighbours that allow it share a batch."""
    batches: list[list[OpenCall]] = []
    joinable = False
    for open_call in view.turn.calls:
        if open_call.result is None and open_call.by == by:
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
    if (yield from is_answered(*questions)):
        return None  # Whoever answered it while other calls ran could not resume.
    return Paused(waiting_for(questions), questions, children, session=session)


# Judging: by the rules, and then by a person.


def judge(
    open_call: OpenCall, context: ToolContext
) -> Do[ToolContext | Question | ToolError, RunError]:
    """Judge an open call. If it may run, give the context whose view holds it as it will run."""
    view, call = context.view, open_call.call
    if open_call.spec is None:
        tools = {**(yield from service(Catalog).tools()), **(yield from service(Mcp).tools())}
        tool = tools.get(call.name) or tools.get(call.name.lower())
        if tool and is_denied(view.profile.rules, tool.spec):
            return ToolError(_FORBIDDEN.format(call.name))
        names = ", ".join(view.briefing.by_name) or "none"
        return ToolError(f"There is no tool named {call.name!r}. Your tools: {names}.")
    if copies_stand_in(call.arguments):
        return ToolError("An argument is only a note on hidden text. Give the real text instead.")
    doubts = yield from _doubts(call, context)
    if isinstance(doubts, ToolError):
        return doubts
    if view.unsure and is_repeat(view, call):
        doubts.append(Access(call.name, f"{call.arguments} {_AGAIN}", "ask", guard="repeat"))
    if not (doubts or open_call.asked):
        return context

    outcome = yield from _consult(call, doubts, context)
    if not isinstance(outcome, View):
        return outcome
    latest = outcome.turn.call(context.key) or open_call
    if latest.call != call:  # A person has edited it.
        return (yield from judge(latest, evolve(context, view=outcome)))
    if latest.question and latest.question.schema is not None:  # Running it would only ask again.
        outcome = yield from approvals.consult(latest.question, outcome)
    return evolve(context, view=outcome) if isinstance(outcome, View) else outcome


def judge_rewritten(call: ToolCall, context: ToolContext) -> Do[Objection, RunError]:
    """Judge a call that a layer or a tool makes in the place of one that was allowed."""
    doubts = yield from _doubts(call, context)
    if isinstance(doubts, ToolError):
        return doubts
    original = context.view.turn.call(context.key)
    if original:  # What was approved for it need not be approved again.
        approved = yield from _doubts(original.call, context)
        if not isinstance(approved, ToolError):
            doubts = [each for each in doubts if each not in approved]
    outcome = yield from _consult(call, doubts, context)
    if not isinstance(outcome, View):
        return outcome
    latest = outcome.turn.call(context.key)
    if original and latest and latest.call != original.call:
        return ToolError(denial(doubts))
    return None


def _doubts(call: ToolCall, context: ToolContext) -> Do[list[Access] | ToolError, Any]:
    """What the rules would have a person approve."""
    rules = context.view.profile.rules
    spec = context.view.briefing.by_name.get(call.name) or ToolSpec(call.name, "", {})
    if (is_ruled := any(rules)) and is_denied(rules, spec):
        return ToolError(_FORBIDDEN.format(call.name))
    try:
        given = yield _tools.needs(call, context)
    except BaseException as error:
        return (yield from contained(error, call.name))
    if not is_ruled and given is by_name(spec):  # Nearly always.
        return []
    if isinstance(accesses := named(spec, given), ToolError):
        return accesses
    doubts = []
    for access in (*accesses, *on_arguments(rules, call)):
        action = verdict(rules, access)
        if action == "deny":
            return ToolError(_FORBIDDEN.format(f"`{access}`"))
        if action == "ask":
            doubts.append(access)
    return doubts


def named(spec: ToolSpec, given: Any) -> Sequence[Access] | ToolError:
    """Whatever else a tool says that it does, the rules that name the tool apply."""
    if isinstance(given, ToolError):
        return given
    accesses = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    if not all(isinstance(each, Access) for each in accesses):
        return ToolError(f"`needs` of {spec.name} must give a list of Access, not {given!r:.60}")
    if any(each.tool == spec.name and (each.family or not spec.family) for each in accesses):
        return accesses
    extra = [Access(spec.name, each.target, family=spec.family) for each in accesses]
    return [*accesses, *extra] or by_name(spec)


def by_name(spec: ToolSpec) -> Sequence[Access]:
    """What a call amounts to if its tool says no more."""
    return _by_name(spec.name, spec.family, spec.named_only)


@lru_cache(maxsize=1024)
def _by_name(tool: str, family: str, named_only: bool) -> Sequence[Access]:
    return (Access(tool, family=family, named_only=named_only),)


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
    judged = context.view.turn.call(context.key) or OpenCall(context.key, call)
    latest = view.turn.call(context.key) or judged
    for given in latest.answers:  # A crash may have come between an answer and its grant.
        yield from approvals.grant(given.question, given.ruling, view.info.root)
    if refusal := refusal_of(latest, call):
        return ToolError(refusal)
    if latest.call != judged.call:  # It is edited, so these doubts are about another call.
        return ()
    grants = (yield from _sessions.view(view.info.root)).grants
    return tuple(a for a in unapproved(latest, call, doubts) if not is_granted(grants, call, a))
