"""Getting a sound summary out of a model, at a bounded cost.

The first try sends the last request again with one instruction added, so that the provider reads
nearly all of it from its cache. The fallback is a flat transcript, in chunks if need be.
"""

from attrs import evolve

from effectagent import charge, domain
from effectagent.domain import ContextOverflow, ModelRequest, Reply, RunError, UserMessage, View
from effectagent.features.compaction.cutting import EARLIER, Cut, chunks, last_reply, transcript
from effectagent.features.memory import MAX_FACT, commit, keys_of
from effectagent.features.mending import holds_markup
from effectagent.kernel import Do, effect, service
from effectagent.rules import Limits, estimate, request_for, usable, without_thinking
from effectagent.services import Events, Model, Tokens

MAX_CHUNKS = 32  # A transcript is clipped to what about so many requests can take.
_DEFAULTS = domain.CompactionConfig()
_OUTLINE = _DEFAULTS.summary_prompt.partition("{messages}")[2]
_TRIES = 3
_LEAST_CHUNK = 50
_MAX_FACTS = 20
_CUT_OFF = "the summary was cut off"
_IN_PLACE = "[From the runtime, not the user.] Call no tool now, and do not go on with the work."
_FACTS = (
    "From the record that follows, list the facts that will still matter in later, unrelated "
    "sessions: the user's preferences, the project's conventions, decisions taken. Write one short "
    "fact a line, and no secrets. If there are none, write NONE."
)
_model = service(Model)


@effect
def write_summary(view: View, cut: Cut) -> Do[str, RunError]:
    config, window = Limits(view).config, view.window
    own_model = config.model in (None, view.profile.model)
    if config.model and not own_model:
        window = (yield from _model.info(config.model)).window
    if config.flush_before_compact:
        try:
            yield from _flush(view, _transcript(view, cut, window), window)
        except RunError as error:
            warning = domain.Warned(view.source, f"no facts were remembered: {error}")
            yield from service(Events).emit(warning)
    tries, as_usual = _TRIES, own_model and config.summary_prompt == _DEFAULTS.summary_prompt
    if as_usual and (request := _again(view, cut)):
        try:
            return (yield from _summary(view, request, cut.room))
        except ContextOverflow:
            pass  # The transcript is sent in chunks that fit, so this was no try.
        except _Unfit:
            tries -= 1
    return (yield from _in_chunks(view, cut, window, tries))


def _in_chunks(view: View, cut: Cut, window: int, tries: int) -> Do[str, RunError]:
    """Summarise chunk by chunk, each time with the summary so far."""
    template, rest = Limits(view).config.summary_prompt, _transcript(view, cut, window)
    notes, wrote_for, failures, most = "", window, 0, window
    for _ in range(4 * MAX_CHUNKS):
        room = usable(window, _DEFAULTS)
        system = f"You write summaries. {_limits(view, min(cut.target, room // 4) >> failures)}"
        earlier = f"{EARLIER}{notes}\n\n" if notes else ""
        spare = (room - estimate(system + template) - 20) // template.count("{messages}")
        if notes and estimate(notes) > spare * 2 // 3 and window < wrote_for:
            notes, rest = "", earlier + rest  # They suit a window that proved smaller.
            continue
        if (budget := min(most, spare - estimate(earlier))) < _LEAST_CHUNK:
            raise _failure("its model's window has no room for the history")
        chunk = next(chunks(rest, budget), "")
        prompt = template.replace("{messages}", earlier + chunk)
        limit = cut.room if chunk == rest else spare * 2 // 3  # The next chunk needs room too.
        try:
            notes = yield from _summary(view, _flat(view, system, prompt, window), limit)
        except ContextOverflow as refusal:
            window = min(window, refusal.limit or estimate(system + prompt))
            most = estimate(chunk) // 2
        except _Unfit as problem:
            if (failures := failures + 1) == tries:
                raise _failure(str(problem)) from None
            if str(problem) == _CUT_OFF:
                most = max(estimate(chunk) // 2, _LEAST_CHUNK)  # Leave it more of the window.
        else:
            wrote_for, rest, failures = window, rest[len(chunk) :], 0
            if not rest:
                return notes
    raise _failure(f"it took more than {4 * MAX_CHUNKS} requests")


class _Unfit(Exception):
    """A try gave no summary, and another may."""


def _summary(view: View, request: ModelRequest, limit: int) -> Do[str, RunError]:
    try:
        reply = yield from _ask(request)
    except (ContextOverflow, domain.BudgetExceeded):
        raise
    except domain.ModelError as error:
        hopeless = error.kind in ("auth", "quota")
        raise (_failure if hopeless else _Unfit)(error.message or "the model failed") from None
    if reply.finish in ("length", "refusal"):
        raise _Unfit(_CUT_OFF if reply.finish == "length" else "the model refused")
    written = holds_markup(text := _said(reply), view.briefing.by_name)
    if reply.message.calls or reply.finish == "malformed" or written:
        raise _Unfit("the model called a tool instead")
    if not text:
        raise _Unfit("the summary was empty")
    if (tokens := (yield from service(Tokens).estimate(text))) > limit:
        raise _Unfit(f"the summary took {tokens:,} tokens, of {limit:,} free")
    return text


def _flush(view: View, text: str, window: int) -> Do[None, RunError]:
    keys = keys_of(view.info.owner, view.info.workspace)[::-1]  # The facts are about the folder.
    for chunk in chunks(text, max(usable(window, _DEFAULTS) - estimate(_FACTS) - 20, _LEAST_CHUNK)):
        reply = yield from _ask(evolve(_flat(view, _FACTS, chunk, window), purpose="memory"))
        lines = _said(reply).splitlines()[: None if reply.finish == "stop" else -1]
        facts = [line.strip().removeprefix("- ").removeprefix("* ") for line in lines]
        facts = [fact for fact in facts if fact.upper().strip(".") not in ("", "NONE")]
        if facts := [fact for fact in facts if len(fact) <= MAX_FACT][:_MAX_FACTS]:
            yield from commit(view.info, f"c{view.length}", keys, facts)


def _ask(request: ModelRequest) -> Do[Reply, RunError]:
    reply = yield from _model.complete(request)
    if reply.usage.total:
        yield from charge(request.source.session, reply.usage)
    return reply


def _again(view: View, cut: Cut) -> ModelRequest | None:
    """The last request with the instruction added, if that leaves room for the summary."""
    last = last_reply(view.history)  # The cut may take more than was sent.
    items = view.history[: last if last >= bool(view.summary) + len(cut.head) else None]
    instruction = f"{_IN_PLACE}{_OUTLINE} {_limits(view, cut.target)}"
    unsent = sum(item.tokens for item in view.history[len(items) :])
    room = view.window - (view.tokens - unsent) - estimate(instruction) - 20
    if room < cut.target:
        return None
    messages = (*(item.message for item in items), UserMessage(instruction))
    request = request_for(view)
    return evolve(request, messages=messages, room=room, purpose="summary", output_schema=None)


def _flat(view: View, system: str, text: str, window: int) -> ModelRequest:
    model = Limits(view).config.model or view.profile.model
    room, said = max(window - estimate(system + text) - 20, 1), (UserMessage(text),)
    return ModelRequest(model, system, said, room=room, purpose="summary", source=view.source)


def _transcript(view: View, cut: Cut, window: int) -> str:
    longest = usable(view.window, _DEFAULTS) // 2  # The model itself can never have seen much more.
    return transcript(view, cut, MAX_CHUNKS * usable(window, _DEFAULTS) // 2, longest)


def _said(reply: Reply) -> str:
    return without_thinking(reply.message.text).strip()


def _limits(view: View, tokens: int) -> str:
    focus = view.pending.focus if view.pending else ""
    return f"Use at most {max(tokens // 2, 20)} words." + (focus and f" Focus on: {focus}")


def _failure(problem: str) -> domain.CompactionError:
    return domain.CompactionError(f"could not summarise, so the history is as it was: {problem}")
