"""Getting a sound summary out of a model, at a bounded cost.

The first try sends the last request again with one instruction added, so that the provider reads
nearly all of it from its cache. The fallback is a flat transcript, in chunks if need be.
"""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve, frozen

from effectagent.domain import (
    BudgetExceeded,
    CompactionConfig,
    CompactionError,
    ContextOverflow,
    Message,
    ModelError,
    ModelRequest,
    Reply,
    RunError,
    UserMessage,
    View,
    Warned,
)
from effectagent.domain.log import Spent
from effectagent.features.compaction.cutting import Cut, chunks, last_request, transcript
from effectagent.features.memory.facts import MAX_FACT, commit, keys_of, plan
from effectagent.kernel import Do, catch, effect, fail
from effectagent.rules import Limits, estimate, holds_markup, request_for, usable, without_thinking
from effectagent.services import Events, Memory, Model, Sessions, Tokens

MAX_CHUNKS = 32  # A transcript is clipped to what about so many requests can take.
_DEFAULTS = CompactionConfig()
_OUTLINE = _DEFAULTS.summary_prompt.partition("{messages}")[2]
_TRIES = 3
_LEAST_CHUNK = 50
_MAX_FACTS = 20
_IN_PLACE = (
    "[From the runtime, not the user.] Your context is about to be cut. Call no tool now, and do "
    "not go on with the work."
)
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
        config, window = Limits(view).config, view.window
        own_model = config.model in (None, view.profile.model)
        if config.model and not own_model:
            window = (yield from self.model.info(config.model)).window
        if config.flush_before_compact:
            yield from self._flush(view, _transcript(view, cut, window), window)
        tries = _TRIES
        if (
            own_model
            and config.summary_prompt == _DEFAULTS.summary_prompt
            and (request := _again(view, cut))
        ):
            reply = yield from catch(ModelError)(self._ask(request))
            if not isinstance(reply, ContextOverflow):
                if not (yield from self._problem(view, reply, cut.room)) and isinstance(
                    reply, Reply
                ):
                    return _said(reply)
                tries -= 1
        return (yield from self._in_chunks(view, cut, window, tries))

    def _in_chunks(self, view: View, cut: Cut, window: int, tries: int) -> Do[str, RunError]:
        """Summarise chunk by chunk, each time with the summary so far."""
        template, rest = Limits(view).config.summary_prompt, _transcript(view, cut, window)
        notes, wrote_for, failures, most = "", window, 0, window
        for _ in range(4 * MAX_CHUNKS):
            room = usable(window, _DEFAULTS)
            system = f"You write summaries. {_limits(view, min(cut.target, room // 4) >> failures)}"
            earlier = f"{transcript((), notes)}\n\n" if notes else ""
            spare = (room - estimate(system + template) - 20) // template.count("{messages}")
            if notes and estimate(notes) > spare * 2 // 3 and window < wrote_for:
                notes, rest = "", earlier + rest  # They suit a window that proved smaller.
                continue
            if (budget := min(most, spare - estimate(earlier))) < _LEAST_CHUNK:
                return (yield from fail(_failure("its model's window has no room for the history")))
            chunk = next(chunks(rest, budget), "")
            prompt = template.replace("{messages}", earlier + chunk)
            reply = yield from catch(ModelError)(self._ask(_flat(view, system, prompt, window)))
            if isinstance(reply, ContextOverflow):
                shown = reply.limit or estimate(system + prompt)
                window, most = min(window, shown), estimate(chunk) // 2
                continue
            # A summary on the way must leave room for the next chunk.
            limit = cut.room if chunk == rest else spare * 2 // 3
            if problem := (yield from self._problem(view, reply, limit)):
                if (failures := failures + 1) == tries:
                    return (yield from fail(_failure(problem)))
                if isinstance(reply, Reply) and reply.finish == "length":
                    most = max(estimate(chunk) // 2, _LEAST_CHUNK)  # Leave it more of the window.
            elif isinstance(reply, Reply):
                notes, wrote_for, rest, failures = _said(reply), window, rest[len(chunk) :], 0
                if not rest:
                    return notes
        return (yield from fail(_failure(f"it took more than {4 * MAX_CHUNKS} requests")))

    def _problem(self, view: View, reply: Reply | ModelError, limit: int) -> Do[str, RunError]:
        """What is wrong with a reply. It fails where another try could not help."""
        if isinstance(reply, BudgetExceeded):
            return (yield from fail(reply))
        if isinstance(reply, ModelError):
            if reply.kind in ("auth", "quota"):
                return (yield from fail(_failure(reply.message)))
            return reply.message or "the model failed"
        if reply.finish in ("length", "refusal"):
            return "the summary was cut off" if reply.finish == "length" else "the model refused"
        written = holds_markup(_said(reply), view.briefing.by_name)
        if reply.message.calls or reply.finish == "malformed" or written:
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
        room = max(usable(window, _DEFAULTS) - estimate(_FACTS) - 20, _LEAST_CHUNK)
        for chunk in chunks(text, room):
            reply = yield from self._ask(
                evolve(_flat(view, _FACTS, chunk, window), purpose="memory")
            )
            lines = _said(reply).splitlines()[: None if reply.finish == "stop" else -1]
            facts = [line.strip().removeprefix("- ").removeprefix("* ") for line in lines]
            facts = [fact for fact in facts if fact.upper().strip(".") not in ("", "NONE")]
            facts = [fact for fact in facts if len(fact) <= MAX_FACT][:_MAX_FACTS]
            keys = keys_of(view.info.owner, view.info.workspace)[::-1]  # They are about the folder.
            yield from commit(view.info, (yield from plan(keys, facts)))

    @effect
    def _ask(self, request: ModelRequest) -> Do[Reply, RunError]:
        reply = yield from self.model.complete(request)
        if reply.usage.total:
            now = yield from self.sessions.view(request.source.session)
            yield from self.sessions.append(now.info.id, {f"spent{now.length}": Spent(reply.usage)})
        return reply


def _again(view: View, cut: Cut) -> ModelRequest | None:
    """The last request with the instruction added, if that leaves room for the summary."""
    items = last_request(view, cut)
    instruction = f"{_IN_PLACE}{_OUTLINE} {_limits(view, cut.target)}"
    unsent = sum(item.tokens for item in view.history[len(items) :])
    room = view.window - (view.tokens - unsent) - estimate(instruction) - 20
    if room < cut.target:
        return None
    messages: Sequence[Message] = (*(item.message for item in items), UserMessage(instruction))
    return evolve(
        request_for(view), messages=messages, room=room, purpose="summary", output_schema=None
    )


def _flat(view: View, system: str, text: str, window: int) -> ModelRequest:
    return ModelRequest(
        Limits(view).config.model or view.profile.model,
        system,
        (UserMessage(text),),
        room=max(window - estimate(system + text) - 20, 1),
        purpose="summary",
        source=view.source,
    )


def _transcript(view: View, cut: Cut, window: int) -> str:
    longest = usable(view.window, _DEFAULTS) // 2  # The model itself can never have seen much more.
    return transcript(cut.head, view.summary, MAX_CHUNKS * usable(window, _DEFAULTS) // 2, longest)


def _said(reply: Reply) -> str:
    return without_thinking(reply.message.text).strip()


def _limits(view: View, tokens: int) -> str:
    focus = view.pending.focus if view.pending else ""
    return f"Use at most {max(tokens // 2, 20)} words." + (focus and f" Focus on: {focus}")


def _failure(problem: str) -> CompactionError:
    return CompactionError(f"could not summarise, so the history is as it was: {problem}")
