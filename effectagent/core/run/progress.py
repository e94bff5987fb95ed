"""Whether a run is getting anywhere, and what to tell a model that is not."""

import zlib
from collections.abc import Sequence

from effectagent.core.run.replies import MALFORMED
from effectagent.core.session.limits import MAX_ATTEMPTS
from effectagent.domain import Answer, CompactionError, RunError, Stuck, View

_WARN_AT, _FAIL_AT = 3, 6
_LONGEST_CYCLE = 4
_MAX_SILENCES = 3
MEMORY = _FAIL_AT * _LONGEST_CYCLE

WRAP_UP = "You have reached the step limit. Call no tools. Say what you did and what remains."
_SILENT = "Your reply was empty. Call a tool, or give your answer."
_REPEATING = "You keep repeating the same calls and getting the same results. Try something else."
_GO_ON = "Go on with the task."


def digest(outcomes: Sequence[str]) -> int:
    """Equal for steps with the same calls and results, in any order and any process."""
    return zlib.crc32("\0".join(sorted(outcomes)).encode())


def repeats(recent: Sequence[int]) -> int:
    """How many times in a row the latest step, or short cycle of steps, has happened."""
    if not recent or recent.count(recent[-1]) == 1:
        return 1
    most = 1
    for period in range(1, _LONGEST_CYCLE + 1):
        run = period
        while run < len(recent) and recent[-1 - run] == recent[-1 - run + period]:
            run += 1
        most = max(most, run // period)
    return most


def at_limit(view: View) -> bool:
    return 0 < view.profile.max_steps <= view.steps


def dead_end(view: View) -> RunError | None:
    """Why the run cannot go on, if it cannot."""
    if view.failure is not None:
        return view.failure
    if view.progress.attempts > MAX_ATTEMPTS:
        return CompactionError(
            f"the context still does not fit after {MAX_ATTEMPTS} compactions in a row: "
            "check the model's real window, and give it as the context window"
        )
    if view.progress.silences >= _MAX_SILENCES:
        if view.progress.nudge.startswith(MALFORMED):
            return Stuck(f"the model's tool call could not be read, after {_MAX_SILENCES} tries")
        return Stuck(f"the model gave {_MAX_SILENCES} empty replies in a row")
    if view.repeats >= _FAIL_AT:
        return Stuck(f"the model repeated the same calls with the same results {_FAIL_AT} times")
    return None


def nudge(view: View) -> str:
    """What the model must be told before its next reply, and has not been."""
    progress = view.progress
    if at_limit(view):
        text = WRAP_UP
    elif progress.silences:
        text = "" if progress.nudge.startswith(MALFORMED) else _SILENT
    elif view.repeats >= _WARN_AT:
        text = _REPEATING
    else:
        text = _GO_ON if view.history.ends_in_reply or progress.nudge == WRAP_UP else ""
    return "" if text == progress.nudge else text


def answer_of(view: View) -> Answer:
    """Give the answer of a run that has finished."""
    text = view.answer or ""
    replies = (item.message for item in reversed(view.history) if item.is_reply)
    cited = getattr(next(replies, None), "citations", ())
    return Answer(view.info.id, text, text, view.steps, view.compactions, view.usage, cited)
