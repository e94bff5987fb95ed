"""Getting a sound summary out of a model, of a transcript of any length."""

from __future__ import annotations

from typing import Literal

from attrs import frozen

from effectagent.domain import (
    BudgetExceeded,
    CompactionError,
    ContextOverflow,
    ModelError,
    ModelRequest,
    Reply,
    RunError,
    UserMessage,
    View,
    Warned,
)
from effectagent.domain.log import Spent
from effectagent.kernel import Do, catch, effect, fail
from effectagent.rules.cutting import Cut, chunks, transcript
from effectagent.rules.limits import DEFAULTS, config_of, usable
from effectagent.rules.thinking import without_thinking
from effectagent.rules.tokens import estimate
from effectagent.services import Events, Memory, Model, Sessions, Tokens

_TRIES = 3
_LEAST_CHUNK = 50
_MAX_FACTS = 20
_FACTS = (
    "From the record that follows, list the facts that will still matter in later, unrelated "
    "sessions: the user's preferences, the project's conventions, decisions taken. Write one short "
    "fact a line, and no secrets. If there are none, write NONE."
)


@frozen
class Summaries:
    model: Model
    sessions: Sessions
    memory: Memory
    events: Events
    tokens: Tokens

    @effect
    def write(self, view: View, cut: Cut) -> Do[str, RunError]:
        """Summarise chunk by chunk, each time with the notes so far."""
        config = config_of(view)
        window = view.window
        if config.model and config.model != view.profile.model:
            window = (yield from self.model.info(config.model)).window
        rest = transcript(cut.head, view.summary)
        if config.flush_before_compact:
            yield from self._flush(view, rest, window)

        notes, wrote_for, failures, most = "", window, 0, window
        while rest:
            room = usable(window, DEFAULTS)
            system = _instructions(view, min(cut.target, room // 4) >> failures)
            earlier = f"{transcript((), notes)}\n\n" if notes else ""
            copies = config.summary_prompt.count("{messages}")
            spare = (room - estimate(system + config.summary_prompt) - 20) // copies
            if notes and estimate(notes) > spare * 2 // 3 and window < wrote_for:
                notes, rest = "", earlier + rest  # They suit a window that proved smaller.
                continue
            if (budget := min(most, spare - estimate(earlier))) < _LEAST_CHUNK:
                return (yield from fail(_failure("its model's window has no room for the history")))
            chunk = next(chunks(rest, budget))
            prompt = config.summary_prompt.replace("{messages}", earlier + chunk)
            reply = yield from catch(ModelError)(self._ask(view, "summary", system, prompt, window))
            if isinstance(reply, BudgetExceeded):
                return (yield from fail(reply))
            if isinstance(reply, ContextOverflow):
                shown = reply.limit or estimate(system + prompt)
                window, most = min(window, shown), estimate(chunk) // 2
                continue
            # Notes on the way must leave room for the next chunk.
            limit = cut.room if chunk == rest else spare * 2 // 3
            if problem := (yield from self._problem(reply, limit)):
                failures += 1
                if failures == _TRIES or getattr(reply, "kind", "") in ("auth", "quota"):
                    return (yield from fail(_failure(problem)))
                if isinstance(reply, Reply) and reply.finish == "length":
                    most = max(estimate(chunk) // 2, _LEAST_CHUNK)  # Leave it more of the window.
            elif isinstance(reply, Reply):
                notes, wrote_for, rest, failures = _said(reply), window, rest[len(chunk) :], 0
        return notes

    def _problem(self, reply: Reply | ModelError, limit: int) -> Do[str]:
        if isinstance(reply, ModelError):
            return reply.message or "the model failed"
        if reply.finish != "stop":
            return "the summary was cut off" if reply.finish == "length" else "the model refused"
        if reply.message.calls:
            return "the model called a tool instead"
        if not _said(reply):
            return "the summary was empty"
        tokens = yield from self.tokens.estimate(_said(reply))
        return f"the summary took {tokens:,} tokens, of {limit:,} free" if tokens > limit else ""

    def _flush(self, view: View, text: str, window: int) -> Do[None]:
        error = yield from catch(RunError)(self._extract(view, text, window))
        if error:
            yield from self.events.emit(Warned(view.source, f"no facts were remembered: {error}"))

    @effect
    def _extract(self, view: View, text: str, window: int) -> Do[None, RunError]:
        room = max(usable(window, DEFAULTS) - estimate(_FACTS) - 20, _LEAST_CHUNK)
        for chunk in chunks(text, room):
            reply = yield from self._ask(view, "memory", _FACTS, chunk, window)
            lines = _said(reply).splitlines()[: None if reply.finish == "stop" else -1]
            facts = [line.strip().removeprefix("- ").removeprefix("* ") for line in lines]
            facts = [fact for fact in facts if fact.upper().strip(".") not in ("", "NONE")]
            yield from self.memory.remember(view.info.workspace, facts[:_MAX_FACTS])

    @effect
    def _ask(
        self, view: View, purpose: Literal["summary", "memory"], system: str, text: str, window: int
    ) -> Do[Reply, RunError]:
        request = ModelRequest(
            config_of(view).model or view.profile.model,
            system,
            (UserMessage(text),),
            room=max(window - estimate(system + text) - 20, 1),
            purpose=purpose,
            source=view.source,
        )
        reply = yield from self.model.complete(request)
        if reply.usage.total:
            now = yield from self.sessions.view(view.info.id)
            yield from self.sessions.append(now.info.id, {f"spent{now.length}": Spent(reply.usage)})
        return reply


def _said(reply: Reply) -> str:
    return without_thinking(reply.message.text).strip()


def _instructions(view: View, tokens: int) -> str:
    focus = view.pending.focus if view.pending else ""
    words = max(tokens // 2, 20)
    return f"You write summaries of at most {words} words." + (focus and f" Focus on: {focus}")


def _failure(problem: str) -> CompactionError:
    return CompactionError(f"could not summarise, so the history is as it was: {problem}")
