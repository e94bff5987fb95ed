"""Where a compaction cuts, and what the summariser and then the model get to read."""

import re
from collections.abc import Iterator, Sequence

from attrs import frozen
from returns.result import Failure, Result, Success

from effectagent.domain import Item, TooLarge, ToolResult, View
from effectagent.features.compaction.notes import notes_room
from effectagent.rules import Limits, carry, estimate, fit, head_and_tail, text_of, usable

EARLIER = "[earlier summary]\n"
_LEAST_SUMMARY, _MOST_SUMMARY = 64, 4000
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
        return Failure(too_large(view, refused=bool(view.sizing.guessed)))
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
    return Success(Cut(tuple(items[:start]), tuple(i.id for i in kept), target, room - 1, notes))


def _tail_start(items: Sequence[Item], view: View, spare: int, count: int, most: int) -> int:
    config = Limits(view).config
    if config.keep_tokens == config.keep_messages == 0:
        return len(items)
    share = int(config.keep_tokens_ratio * usable(view.window, config))
    share = max(config.keep_tokens_min, min(share, config.keep_tokens_max))
    tokens = {-1: share, 0: spare}.get(config.keep_tokens, config.keep_tokens)
    count = count if config.keep_tokens else min(count, config.keep_messages)
    start = cut_point(items, min(spare, tokens), count)
    # Results that the model has not yet seen are worth a longer tail than was asked for.
    last = last_reply(items)
    return last if cut_point(items, most, len(items)) <= last < start else start


def too_large(view: View, refused: bool) -> TooLarge:
    """Name the part that does not fit. A refusal's window may be a guess, so it is not quoted."""
    system = view.briefing.tokens
    request = next((i.tokens for i in reversed(view.history) if i.id in view.requests), 0)
    share = f"about {max(system, request):,} tokens, too much of the model's window"
    share += f" of {view.window:,}"
    if refused:
        count = sum(len(getattr(message, "images", ())) for message in view.history.messages)
        images = f", with {count} image(s)" if count else ""
        problem = (
            "the request was refused, and none of it can be left out: "
            f"{view.sizing.refusal.rstrip('.')}. The system prompt and tools take about {system:,} "
            f"tokens, and the request {view.history.tokens:,}{images}: make them smaller, or "
            "resume to try again"
        )
    elif system > request:
        problem = f"the system prompt and tools take {share}: shorten them, or use a larger window"
    else:
        advice = "shorten it, or put the text in a file for the agent to read"
        problem = f"the request takes {share}: {advice}"
    return TooLarge(problem, "system prompt" if system > request else "request")


def last_reply(items: Sequence[Item]) -> int:
    return next((i for i in reversed(range(len(items))) if items[i].is_reply), len(items))


def transcript(view: View, cut: Cut, total: int, longest: int) -> str:
    """What is summarised as flat text, so that the summariser needs no tools to read it.

    The longest messages are clipped to keep each within `longest` tokens, and all within `total`.
    """
    sizes = sorted(min(item.tokens, longest) for item in cut.head)
    for index, size in enumerate(sizes):
        if size > (share := total // (len(sizes) - index)):
            longest = share
            break
        total -= size
    lines = [EARLIER + view.summary] if view.summary else []
    for item in cut.head:
        message, text = item.message, text_of(item.message)
        speaker = "agent" if item.is_reply else "user"
        text = head_and_tail(text, longest) if item.tokens > longest else text
        if isinstance(message, ToolResult):
            speaker = f"{'error' if message.is_error else 'result'} from {message.name}"
            text = _SPEAKER.sub(r"(\1)", text)  # So that no output can pose as the user.
        lines.append(f"[{speaker}]\n{text}")
    return "\n\n".join(lines)


def chunks(text: str, tokens: int) -> Iterator[str]:
    """Split text into pieces of at most `tokens`, between messages or lines where it can."""
    while text:
        end = max(fit(text, tokens), 1)
        if end < len(text):
            breaks = (text.rfind(mark, end // 2, end) + 1 for mark in ("\n\n[", "\n"))
            end = next(filter(None, breaks), end)
        yield text[:end]
        text = text[end:]
