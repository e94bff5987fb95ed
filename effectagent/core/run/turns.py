"""One exchange with the model: what must come before it, the request, and storing the reply."""

import json
from collections.abc import Sequence

from effectagent.core.run.guards import conversation_problem, invalid_request
from effectagent.core.run.overflow import (
    as_overflow,
    learned_window,
    pictures_to_shed,
    window_of_cut,
)
from effectagent.core.run.progress import at_limit, nudge
from effectagent.core.run.replies import entries_for
from effectagent.core.session.limits import trigger_warning
from effectagent.core.session.sessions import is_heard
from effectagent.core.session.tokens import schema_text
from effectagent.domain import (
    ContextOverflow,
    Continue,
    GuaranteeBroken,
    ModelRequest,
    Paused,
    Reply,
    RunError,
    StepLimit,
    StepStarted,
    ToolSpec,
    View,
    Warned,
)
from effectagent.domain.log import Accepted, Briefed, Briefing, Ended, Nudged, Refused, Shed, Sound
from effectagent.kernel import Do, catch, fail, service
from effectagent.kernel.fiber import HANDLERS
from effectagent.services import (
    Events,
    Model,
    Review,
    Sessions,
    Shortlist,
    SystemPrompt,
    Tokens,
    Tools,
)

_AS_JSON = "Give your final answer as JSON alone, in this schema:"
_sessions, _events = service(Sessions), service(Events)


def prepare(model: Model, view: View) -> Do[View, RunError]:
    """Fix the system prompt and the tools, and tell the model whatever it must be told."""
    session = view.info.id
    if not view.briefed:
        yield from brief(model, view)
        view = yield from _sessions.view(session)
        if problem := conversation_problem(view):  # Someone wrote to the store, past the guard.
            return (yield from fail(GuaranteeBroken(*invalid_request(problem))))
    if not view.turn.calls and (text := nudge(view)):
        yield from _sessions.append(session, Sound({f"n{view.length}": Nudged(text)}))
        view = yield from _sessions.view(session)
    return view


def brief(model: Model, view: View) -> Do[View, RunError]:
    if not view.history:
        return (yield from fail(RunError(f"session {view.info.id} has no prompt: send one")))
    window = view.profile.context_window
    if window is None:
        info = yield from model.info(view.profile.model)
        window = info.window
        if info.warning and not view.briefing.tokens and not view.info.is_subagents:
            yield from _events.emit(Warned(view.source, info.warning))
    tools = tuple((yield from service(Tools).offer(view.profile)))
    if len({tool.name for tool in tools}) < len(tools):
        return (yield from fail(GuaranteeBroken(*invalid_request("two tools have one name"))))
    known = min(view.sizing.learned or window, window)
    tools = tuple((yield from service(Shortlist).choose(view, tools, known)))
    system = yield from _system(view, tools, known)
    tokens = yield from service(Tokens).estimate(f"{system}\n{schema_text(tools)}")
    briefing = Briefing(system, tools, window, tokens + 10 * (1 + len(tools)))
    entry = Briefed(None if briefing == view.briefing else briefing)
    after = yield from _sessions.append(view.info.id, {f"brief{view.length}": entry})
    if (warning := trigger_warning(after)) and not trigger_warning(view):
        yield from _events.emit(Warned(view.source, warning))
    return after


def _system(view: View, tools: Sequence[ToolSpec], window: int) -> Do[str, RunError]:
    """The form of the answer holds whichever `SystemPrompt` is in use."""
    profile = view.profile
    parts = list((yield from service(SystemPrompt).build(view, tools, window)).values())
    if profile.check and profile.check.schema is not None:
        parts.append(f"{_AS_JSON}\n{json.dumps(profile.check.schema, ensure_ascii=False)}")
    return "\n\n".join(parts)


def review(view: View, draft: str) -> Do[Continue | Paused, RunError]:
    """Accept the draft as the answer, or send it back with what is wrong."""
    objection = yield from catch(Paused)(service(Review).objection(view, draft))
    if isinstance(objection, Paused):
        return objection
    id, entry = ("n", Nudged(objection)) if objection else ("ok", Accepted())
    yield from _sessions.append(view.info.id, Sound({f"{id}{view.length}": entry}))
    return Continue()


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


def ask(model: Model, view: View) -> Do[View | ContextOverflow, RunError]:
    """Call the model and store its reply. A refusal that compacting may cure is returned."""
    session, request = view.info.id, request_for(view)
    if is_heard((yield from HANDLERS)):
        yield from _events.emit(StepStarted(view.source, view.steps + 1, view.tokens, view.window))
    try:
        reply = yield from model.complete(request)
    except RunError as error:
        if count := pictures_to_shed(view, error):
            shed = Sound({f"shed{view.length}": Shed(count, error.message)})
            yield from _sessions.append(session, shed)
            return (yield from ask(model, (yield from _sessions.view(session))))
        if (refusal := as_overflow(error, view)) is None:
            raise
        borrowed = refusal.model not in ("", request.model)
        refused = Refused(
            learned_window(view, refusal), not refusal.limit, refusal.message, borrowed
        )
        yield from _sessions.append(session, {f"refused{view.length}": refused})
        return refusal if view.profile.compaction.config else (yield from fail(refusal))
    if not isinstance(reply, Reply):
        advice = "the model, and each hook around it, must return a Reply"
        raise TypeError(f"Model.complete gave {reply!r:.60}: {advice}")
    entries = yield from entries_for(view, reply, wrap_up=not request.allow_calls)
    if window := window_of_cut(view, reply.usage):
        entries[f"refused{view.length}"] = Refused(window, silent=True)
    if not request.allow_calls:
        problem = f"reached the limit of {view.profile.max_steps} steps: resume to go on"
        entries[f"end{view.length}"] = Ended(StepLimit(problem, reply.message.text))
    after = yield from _sessions.append(session, entries)
    if after.replies == view.replies:  # Going on would ask, and pay, for ever.
        problem = "the guarantee 'progress' would be broken: `Sessions` did not store the reply"
        return (yield from fail(GuaranteeBroken(problem, "progress")))
    return (yield from brief(model, after)) if not after.briefed and after.calls else after
