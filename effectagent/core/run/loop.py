"""The agent loop.

A step reads the log, does the one thing that it calls for, and appends to it. Nothing else is
carried from step to step, so a crash, a pause and a move to another machine are all the same.
"""

import json
from collections.abc import Mapping

from attrs import evolve, frozen

from effectagent.core.run import calls, overflow
from effectagent.core.run.guards import breach, conversation_problem
from effectagent.core.run.progress import answer_of, at_limit, dead_end, nudge
from effectagent.core.run.replies import entries_for, starts_at_once
from effectagent.core.session.limits import trigger_warning
from effectagent.core.session.sessions import is_heard
from effectagent.core.session.tokens import schema_text
from effectagent.domain import (
    Answer,
    CompactionError,
    Continue,
    Done,
    GuaranteeBroken,
    ModelError,
    ModelRequest,
    Paused,
    Reply,
    RunError,
    Source,
    StepLimit,
    StepStarted,
    StoreError,
    ToolCall,
    View,
    Warned,
    log,
)
from effectagent.kernel import Do, Effect, catch, effect, fail, service, within
from effectagent.kernel.fiber import HANDLERS
from effectagent.services import (
    Background,
    Compaction,
    Events,
    Loop,
    Model,
    Opening,
    Programs,
    Review,
    Sessions,
    Shortlist,
    SystemPrompt,
    Tokens,
    ToolContext,
    Tools,
    holding,
)

CONTINUE = Continue()
_AS_JSON = "Give your final answer as JSON alone, in this schema:"
_sessions, _model, _events = service(Sessions), service(Model), service(Events)


@frozen
class AgentLoop:
    sessions: Sessions
    compaction: Compaction
    loop: Loop  # Itself, through the interpreter, so that layers see every step.

    @effect
    def step(self, session: str) -> Do[Continue | Paused | Done, RunError]:
        try:
            view: View = yield self.sessions.view(session)
            if view.answer is not None:
                return Done(answer_of(view))
            return (yield from self._advance(view)) or CONTINUE
        except RunError as failure:
            error = evolve(failure, session=session)
        if not isinstance(error, StoreError):  # A failure goes in the log, if that still works.
            view = yield from self.sessions.view(session)
            if view.failure is None:
                yield from self.sessions.append(session, {f"end{view.length}": log.Ended(error)})
        raise error

    def _advance(self, view: View) -> Do[Continue | Paused | None, RunError]:
        if error := dead_end(view):
            return (yield from fail(error))
        if view.profile.program:
            paused = yield from service(Programs).step(view)
            return paused and (yield from calls.suspend(view.info.id, [paused]))
        if view.draft is not None:
            return (yield from _review(view, view.draft))
        if view.jobs and (outcome := (yield from service(Background).tend(view))):
            waits = isinstance(outcome, Paused)
            return (yield from calls.suspend(view.info.id, ())) if waits else outcome
        if view.pending and not view.calls:
            if (yield from overflow.process(view)) == "stop":
                raise CompactionError("the compaction strategy stopped the run")
            return None

        if not view.briefed or nudge(view):
            view = yield from _prepare(view)
        if view.turn.calls:  # A crash or a pause left them open.
            return (yield from calls.settle(view))
        if (yield self.compaction.is_overflow(view)):
            if (view := (yield from overflow.shrink(view))).pending:
                return None
            view = yield from _prepare(view)
        replied = yield from _ask(view)
        return (yield from calls.settle(replied, fresh=True)) if replied else None

    def run(self, session: str, opening: Opening | None = None) -> Effect[Answer, RunError]:
        # A run goes on from its log, and not from the top, so places in its hooks are never reused.
        return holding(self.sessions, session, within(Source(session), self._run(session, opening)))

    @effect
    def _run(self, session: str, opening: Opening | None) -> Do[Answer, RunError]:
        if opening and (entries := opening((yield from self.sessions.view(session)))):
            yield from self.sessions.append(session, entries)
        while not isinstance(outcome := (yield self.loop.step(session)), (Done, Paused)):
            pass
        return outcome.answer if isinstance(outcome, Done) else (yield from fail(outcome))


def _prepare(view: View) -> Do[View, RunError]:
    """Fix the system prompt and the tools, and tell the model whatever it must be told."""
    session = view.info.id
    if not view.briefed:
        yield from brief(view)
        view = yield from _sessions.view(session)
        if problem := conversation_problem(view):  # Someone wrote to the store, past the guard.
            raise GuaranteeBroken(*breach("valid request", problem))
    if not view.turn.calls and (text := nudge(view)):
        yield from _sessions.append(session, log.Sound({f"n{view.length}": log.Nudged(text)}))
        view = yield from _sessions.view(session)
    return view


def brief(view: View) -> Do[View, RunError]:
    if not view.history:
        raise RunError(f"session {view.info.id} has no prompt: send one")
    window = view.profile.context_window
    if window is None:
        info = yield from _model.info(view.profile.model)
        window = info.window
        if info.warning and not view.briefing.tokens and not view.info.is_subagents:
            yield from _events.emit(Warned(view.source, info.warning))
    tools = tuple((yield from service(Tools).offer(view.profile)))
    if len({tool.name for tool in tools}) < len(tools):
        raise GuaranteeBroken(*breach("valid request", "two tools have one name"))
    known = min(view.sizing.learned or window, window)
    tools = tuple((yield from service(Shortlist).choose(view, tools, known)))
    parts = list((yield from service(SystemPrompt).build(view, tools, known)).values())
    if (check := view.profile.check) and check.schema is not None:  # Under any `SystemPrompt`.
        parts.append(f"{_AS_JSON}\n{json.dumps(check.schema, ensure_ascii=False)}")
    system = "\n\n".join(parts)
    tokens = yield from service(Tokens).estimate(f"{system}\n{schema_text(tools)}")
    briefing = log.Briefing(system, tools, window, tokens + 10 * (1 + len(tools)))
    entry = log.Briefed(None if briefing == view.briefing else briefing)
    after = yield from _sessions.append(view.info.id, log.Sound({f"brief{view.length}": entry}))
    if (warning := trigger_warning(after)) and not trigger_warning(view):
        yield from _events.emit(Warned(view.source, warning))
    return after


def _review(view: View, draft: str) -> Do[Paused | None, RunError]:
    """Accept the draft as the answer, or send it back with what is wrong."""
    objection = yield from catch(Paused)(service(Review).objection(view, draft))
    if isinstance(objection, Paused):
        return objection
    id, entry = ("n", log.Nudged(objection)) if objection else ("ok", log.Accepted())
    yield from _sessions.append(view.info.id, log.Sound({f"{id}{view.length}": entry}))
    return None


def request_for(view: View) -> ModelRequest:
    """The request that the view stands for."""
    profile, briefing = view.profile, view.briefing
    return ModelRequest(
        profile.model,
        briefing.system,
        view.history.messages,
        briefing.tools,
        not at_limit(view),
        profile.temperature,
        profile.top_p,
        max(view.window - view.tokens, 1),
        "turn",
        view.source,
        profile.check.schema if profile.check else None,
        profile.effort,
    )


def _ask(view: View) -> Do[View | None, RunError]:
    """Call the model and store its reply. None says that it was refused, and room is being made."""
    session, request = view.info.id, request_for(view)
    if is_heard((yield HANDLERS)):
        yield from _events.emit(StepStarted(view.source, view.steps + 1, view.tokens, view.window))
    try:
        reply = yield _model.complete(request)
    except ModelError as error:
        yield from overflow.recover(view, error)
        return None
    if not isinstance(reply, Reply):
        advice = "the model, and each hook around it, must return a Reply"
        raise TypeError(f"Model.complete gave {reply!r:.60}: {advice}")
    entries = yield from entries_for(view, reply, wrap_up=not request.allow_calls)
    if counted := overflow.short_count(view, reply.usage):
        entries |= yield from overflow.if_cut(view, counted)
    if not request.allow_calls:
        problem = f"reached the limit of {view.profile.max_steps} steps: resume to go on"
        entries[f"end{view.length}"] = log.Ended(StepLimit(problem, reply.message.text))
    after: View = yield _sessions.append(session, entries)
    if after.replies == view.replies:  # Going on would ask, and pay, for ever.
        raise GuaranteeBroken(*breach("progress", "`Sessions` did not store the reply"))
    return (yield from brief(after)) if not after.briefed and after.calls else after


@effect
def call_tools(context: ToolContext, wanted: Mapping[str, ToolCall]) -> Do[View, RunError]:
    """Make calls, by key, from a repeatable tool that `nests`. It may fail with `Paused`.

    Each is like a call of the model's, but its `Returned` only goes in the log. A key that was used
    before makes no new call, and must never be one of a reply's.
    """
    view, by = (yield from _sessions.view(context.view.info.id)), context.key
    fresh = not any(each.by == by for each in view.calls)
    entries = log.Sound()
    for key, call in wanted.items():
        starts = len(wanted) == 1 and starts_at_once(view, call.name)
        entries[f"call{key}"] = log.Called(key, call, starts and fresh, by)
    view = yield from _sessions.append(view.info.id, entries)
    while any(each.by == by for each in view.calls):
        view = view if view.briefed else (yield from brief(view))
        if paused := (yield from calls.settle(view, fresh=fresh, by=by)):
            raise paused
        view, fresh = (yield from _sessions.view(view.info.id)), False
    return view
