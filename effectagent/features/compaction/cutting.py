"""Where a compaction cuts, and what the summariser and then the model get to read."""

import re
from collections.abc import Iterator, Sequence

from attrs import frozen
from returns.result import Failure, Result, Success

from effectagent.domain import CompactionConfig, Item, TooLarge, ToolResult, View
from effectagent.features.compaction.notes import notes_room
from effectagent.rules import Limits, carry, estimate, fit, head_and_tail, text_of, usable

_LEAST_SUMMARY = 64
_MOST_SUMMARY = 4000
_SPEAKER = re.compile(r"(?i)\[(user|agent|earlier summary)\]")


@frozen
class Cut:
    """Where a compaction splits the history. `plan_cut` makes one, and `summarize` is given it.

    Attributes:
        head: The older messages, which the summary must stand for.
        keep: The ids of the messages that stay as they are: the active request and the tail.
        target: The size of summary to ask for, in tokens.
        room: The size of the largest summary that fits.
    """

    head: tuple[Item, ...]
    keep: tuple[str, ...]
    target: int
    room: int
    notes: int = 0  # The budget of the working notes.

    @property
    def drops(self) -> bool:
        return any(item.id not in self.keep for item in self.head)


def tail_tokens(window: int, config: CompactionConfig) -> int:
    """How much of the recent history to keep, if tokens measure it."""
    if config.keep_tokens > 0:
        return config.keep_tokens
    dynamic = int(config.keep_tokens_ratio * usable(window, config))
    return max(config.keep_tokens_min, min(dynamic, config.keep_tokens_max))


def cut_point(items: Sequence[Item], tokens: float, messages: float) -> int:
    """Give the index where the longest tail of at most `tokens` and `messages` starts.

    The tail never starts with a tool result, which would lose its call.
    """
    start = len(items)
    for index in reversed(range(len(items))):
        tokens -= items[index].tokens
        if tokens < 0 or len(items) - index > messages:
            break
        if not isinstance(items[index].message, ToolResult):
            start = index
    return start


def plan_cut(view: View) -> Result[Cut, TooLarge]:
    """Decide what a compaction summarises and what it keeps. It fails if nothing would fit."""
    limits = Limits(view)
    config, window = limits.config, view.window
    items = view.history[bool(view.summary) :]
    requests = limits.requests()
    fixed = view.briefing.tokens + sum(item.tokens for item in requests)
    loose = sum(item.tokens for item in items if item not in requests)
    # At its largest, which is when no tail is kept.
    opening = carry(view, ids := {item.id for item in requests})
    left = max(limits.budget(ids) - estimate(opening.said + opening.loaded), 0)
    notes = min(notes_room(view, ids), left, estimate(view.carried.notes.text) + loose // 4)
    fixed += estimate(opening.text("")) + notes + 10
    # The reply's room is given up only for a request that would not fit otherwise.
    ceiling = limits.usable
    cramped = fixed + _LEAST_SUMMARY >= ceiling
    ceiling = window if cramped else ceiling
    if fixed + _LEAST_SUMMARY >= ceiling:
        return Failure(still_refused(view) if view.sizing.guessed else too_large(view))
    limit = limits.trigger
    target = max(min(limit // 8, (ceiling - fixed) // 3, _MOST_SUMMARY), _LEAST_SUMMARY)

    most = 0 if cramped else min((limit - 1) // 2, ceiling - fixed - 2 * target)
    if forced := view.pending and (view.pending.overflow or not view.pending.auto):
        # The trigger said nothing of this size, so make sure that something goes.
        most = min(most, loose // 2) if view.progress.attempts < limits.attempts else 0
    spare = min(most, limit - fixed - 2 * target)
    count = (config.trigger_messages - 1) // 2 if config.trigger_messages else len(items)
    if limits.reason == "strategy":  # Its measure is unknown, so halve by both of ours.
        target = max(min(target, loose // 4), _LEAST_SUMMARY)
        spare, count = min(spare, loose // 2), min(count, len(items) // 2 - 1)
    if view.sizing.drift > 0:  # The provider counts more than we estimate.
        spare = spare * (view.tokens - view.sizing.drift) // view.tokens
    if fixed >= limit and not (cramped or forced):
        most = ceiling - fixed - 2 * target  # No cut gets under the trigger anyway.
    start = _tail_start(items, view, spare, count, most)

    if view.answer is not None and start == len(items):
        requests = []  # Without its answer, a finished request would look like one still to do.
    kept = [item for item in requests if item in items[:start]] + items[start:]
    room = ceiling - fixed - sum(item.tokens for item in items[start:] if item not in requests)
    return Success(
        Cut(tuple(items[:start]), tuple(item.id for item in kept), target, room - 1, notes)
    )


def _tail_start(items: Sequence[Item], view: View, spare: int, count: int, most: int) -> int:
    config = Limits(view).config
    if config.keep_tokens == 0:
        if not config.keep_messages:
            return len(items)
        start = cut_point(items, spare, min(count, config.keep_messages))
    else:
        start = cut_point(items, min(spare, tail_tokens(view.window, config)), count)
    # Results that the model has not yet seen are worth a longer tail than was asked for.
    last = next((i for i in reversed(range(len(items))) if items[i].is_reply), len(items))
    return last if cut_point(items, most, len(items)) <= last < start else start


def too_large(view: View) -> TooLarge:
    """Name the part that does not fit."""
    system = view.briefing.tokens
    request = next((i.tokens for i in reversed(view.history) if i.id in view.requests), 0)
    window = f"the model's window of {view.window:,}"
    if system > request:
        return TooLarge(
            f"the system prompt and tools take about {system:,} tokens, too much of {window}: "
            "shorten them, or use a larger window",
            "system prompt",
        )
    return TooLarge(
        f"the request takes about {request:,} tokens, too much of {window}: "
        "shorten it, or put the text in a file for the agent to read",
        "request",
    )


def still_refused(view: View) -> TooLarge:
    """For a refusal that no cut can cure. The window may be a mere guess, so it is not quoted."""
    refusal = view.sizing.refusal.rstrip(".")
    images = sum(len(getattr(message, "images", ())) for message in view.history.messages)
    return TooLarge(
        f"the request was refused, and none of it can be left out: {refusal}. "
        f"The system prompt and tools take about {view.briefing.tokens:,} tokens, and the request "
        f"{view.history.tokens:,}{f', with {images} image(s)' if images else ''}: "
        "make them smaller, or resume to try again",
        too_large(view).part,
    )


def last_request(view: View, cut: Cut) -> Sequence[Item]:
    """What the model was last sent, or more if the cut takes more."""
    history = view.history
    last = next((i for i in reversed(range(len(history))) if history[i].is_reply), len(history))
    return history[: last if last >= bool(view.summary) + len(cut.head) else len(history)]


def transcript(
    items: Sequence[Item], previous: str = "", total: int | None = None, longest: int | None = None
) -> str:
    """The history as flat text, so that the summariser needs no tools to read it.

    The longest messages are clipped to keep each within `longest` tokens, and all within `total`.
    """
    sizes = [min(item.tokens, longest or item.tokens) for item in items]
    cap = _fair_share(sizes, sum(sizes) if total is None else total)
    lines = [f"[earlier summary]\n{previous}"] if previous else []
    for item in items:
        message, text = item.message, text_of(item.message)
        speaker = "agent" if item.is_reply else "user"
        if item.tokens > cap:
            text = head_and_tail(text, cap)
        if isinstance(message, ToolResult):
            speaker = f"{'error' if message.is_error else 'result'} from {message.name}"
            text = _SPEAKER.sub(r"(\1)", text)  # So that no output can pose as the user.
        lines.append(f"[{speaker}]\n{text}")
    return "\n\n".join(lines)


def _fair_share(sizes: Sequence[int], total: int) -> int:
    """The largest cap under which the sizes fit the total, so that the largest are cut first."""
    for index, each in enumerate(sorted(sizes)):
        if each > (share := total // (len(sizes) - index)):
            return share
        total -= each
    return max(sizes, default=0)


def chunks(text: str, tokens: int) -> Iterator[str]:
    """Split text into pieces of at most `tokens`, between messages or lines where it can."""
    while text:
        end = max(fit(text, tokens), 1)
        if end < len(text):
            breaks = (text.rfind(mark, end // 2, end) + 1 for mark in ("\n\n[", "\n"))
            end = next(filter(None, breaks), end)
        yield text[:end]
        text = text[end:]
