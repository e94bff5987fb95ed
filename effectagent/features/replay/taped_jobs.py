"""Background jobs in recordings.

When a job ends is a matter of time, which a replay does not have. So a recording holds each job's
entries with the number of the reply that they followed, and a replay appends them there.
"""

from collections import deque
from collections.abc import Callable, Mapping

from effectagent.domain import Continue, Done, Paused, RunError, StoreError, ToolError, View
from effectagent.domain.log import Entry, Nudged, Reaped, Spawned
from effectagent.features.jobs.services import Jobs
from effectagent.features.replay.tape import Exchange
from effectagent.kernel import Do, Effect, Interpreter, Layer, around, catch, service, succeed
from effectagent.services import Background, Loop, Sessions

_sessions = service(Sessions)


def recording_jobs(write: Callable[[Exchange], object], place: Callable[[View], str]) -> Layer:
    @around(Sessions.append)
    def noting(inner: Sessions, session: str, entries: Mapping[str, Entry]) -> Do[View, StoreError]:
        view = yield from inner.append(session, entries)
        for entry in entries.values():
            # `task` runs again in a replay, and starts its own job.
            if isinstance(entry, Reaped) or (isinstance(entry, Spawned) and not entry.task):
                write(Exchange("job", place(view), job=(entry,)))
        return view

    return noting


def replaying_jobs(
    tape: Mapping[tuple[str, str], deque[Exchange]], place: Callable[[View], str]
) -> Layer:
    if not any(kind == "job" for kind, _ in tape):
        return Interpreter()

    def take(view: View) -> Entry | None:
        left = tape.get(("job", place(view)))
        return next(iter(left.popleft().job or ()), None) if left else None

    @around(Loop.step)
    def telling(inner: Loop, session: str) -> Do[Continue | Paused | Done, RunError]:
        view = yield from _sessions.view(session)
        while view.answer is None and not view.calls and (entry := take(view)):
            if isinstance(entry, Reaped) and entry.status != "stopped":
                entry = yield from _awaited(view, entry)
            if entry:
                view = yield from _sessions.append(session, {f"taped{view.length}": entry})
        return (yield from inner.step(session))

    @around(Background.tend)
    def untimed(inner: Background, view: View) -> Effect[Continue | Paused | None, RunError]:
        # Only a run that waits, with no end on the tape, is left to pause by itself.
        return inner.tend(view) if view.history.ends_in_reply else succeed(None)

    return Interpreter(telling, untimed)


def _awaited(view: View, entry: Reaped) -> Do[Entry | None, RunError]:
    """Let a subagent replay its own calls. That logs its end, so only the notice is left."""
    for job in view.jobs:
        if job.key == entry.key and job.task:
            yield from catch(ToolError)(service(Jobs).act(view.info.id, job.id, "wait", 3600))
            return Nudged(entry.notice) if entry.notice else None
    return entry
