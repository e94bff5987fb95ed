"""One exchange with the model: what must come before it, the request, and storing the reply."""

from __future__ import annotations

from attrs import frozen

from effectagent.domain import (
    ContextOverflow,
    ModelRequest,
    RunError,
    StepFinished,
    StepLimit,
    StepStarted,
    View,
    Warned,
)
from effectagent.domain.log import Briefed, Briefing, Ended, Nudged, Refused
from effectagent.kernel import Do, catch, effect, fail
from effectagent.rules.limits import learned_window
from effectagent.rules.progress import at_limit, nudge
from effectagent.rules.replies import entries_for
from effectagent.rules.tokens import schema_text
from effectagent.services import Events, Model, Sessions, SystemPrompt, Tokens, Tools

_overflow = catch(ContextOverflow)


@frozen
class Turns:
    model: Model
    sessions: Sessions
    events: Events
    prompt: SystemPrompt
    tools: Tools
    tokens: Tokens

    @effect
    def prepare(self, view: View) -> Do[View, RunError]:
        """Fix the system prompt and the tools, and tell the model whatever it must be told."""
        session = view.info.id
        if not view.briefed:
            view = yield from self.brief(view)
        if not view.calls and (text := nudge(view)):
            view = yield from self.sessions.append(session, {f"n{view.length}": Nudged(text)})
        return view

    @effect
    def brief(self, view: View) -> Do[View, RunError]:
        if not view.history:
            return (yield from fail(RunError(f"session {view.info.id} has no prompt: send one")))
        window = view.profile.context_window
        if window is None:
            info = yield from self.model.info(view.profile.model)
            window = info.window
            if info.warning and not view.briefing.tokens and not view.profile.depth:
                yield from self.events.emit(Warned(view.source, info.warning))
        tools = yield from self.tools.offer(view.profile)
        parts = yield from self.prompt.build(
            view, tools, min(view.learned_window or window, window)
        )
        system = "\n\n".join(parts.values())
        tokens = yield from self.tokens.estimate(f"{system}\n{schema_text(tools)}")
        briefing = Briefing(system, tools, window, tokens + 10 * (1 + len(tools)))
        entry = Briefed(None if briefing == view.briefing else briefing)
        return (yield from self.sessions.append(view.info.id, {f"brief{view.length}": entry}))

    @effect
    def ask(self, view: View) -> Do[View | ContextOverflow, RunError]:
        """Call the model and store its reply. A refusal that compacting may cure is returned."""
        profile, session, source = view.profile, view.info.id, view.source
        tokens, window, last = view.tokens, view.window, at_limit(view)
        yield self.events.emit(StepStarted(source, view.steps + 1, tokens, window))
        request = ModelRequest(
            profile.model,
            view.briefing.system,
            view.history.messages,
            view.briefing.tools,
            not last,
            profile.temperature,
            profile.top_p,
            max(window - tokens, 1),
            "turn",
            source,
        )
        reply = yield from _overflow(self.model.complete(request))
        if isinstance(reply, ContextOverflow):
            refused = Refused(learned_window(view, reply), not reply.limit, reply.message)
            yield from self.sessions.append(session, {f"refused{view.length}": refused})
            return reply if profile.compaction.config else (yield from fail(reply))
        entries = entries_for(view, reply, wrap_up=last)
        if last:
            problem = f"reached the limit of {profile.max_steps} steps: resume to go on"
            entries[f"end{view.length}"] = Ended(StepLimit(problem, reply.message.text))
        after: View = yield self.sessions.append(session, entries)
        yield self.events.emit(StepFinished(source, reply))
        if reply.finish != "stop" and (after.answer is not None or after.silences):
            cause = "the output limit" if reply.finish == "length" else "a refusal or a filter"
            yield from self.events.emit(Warned(source, f"{cause} cut the answer short"))
        return after
