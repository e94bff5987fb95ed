"""A thread as the store has it, and the runs that this server has going in threads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary

import anyio
from attrs import Factory, define, frozen

from effectagent.backends.ag_ui.messages import PREFIX
from effectagent.backends.runtimes.launches import Launch, StartedRun
from effectagent.core.run import questions as approvals
from effectagent.core.session.reader import PAGE
from effectagent.domain import Question, Record, SessionNotFound, StoreError, View
from effectagent.domain.log import Prompted, Replied
from effectagent.features.following import follower as following
from effectagent.kernel import Do, catch, effect, service
from effectagent.rules import in_force
from effectagent.services import Store, owned

_LEAVING_SECONDS = 1  # A client's next request can overtake the news that it has hung up.


@frozen
class Thread:
    """A session at one moment. The default is one that does not exist."""

    view: View | None = None
    cursor: str | None = None
    at_rest: bool = True
    records: Sequence[Record] = ()
    questions: Sequence[Question] = Factory(list)

    def answer_to(self, prompt: str) -> tuple[int | None, int | None]:
        """The position before the answer to a prompt, and the number of the turn after it.

        The turn's tool calls come before that position, so going back there repeats none.
        """
        standing = in_force(self.records)
        prompts = [(at, each.id) for at, each in standing if isinstance(each.entry, Prompted)]
        turn = next((n for n, (_, id) in enumerate(prompts) if id == prompt), None)
        if turn is None:
            return None, None
        end = prompts[turn + 1][0] if prompts[turn + 1 :] else len(self.records) + 1
        replies = [
            (at, each.entry.reply)
            for at, each in reversed(standing)
            if prompts[turn][0] < at < end and isinstance(each.entry, Replied)
        ]
        answers = [at - 1 for at, _ in takewhile(lambda r: not r[1].message.calls, replies)]
        return min(answers, default=None), turn + 2 if prompts[turn + 1 :] else None


@effect
def look_at(session: str, owner: str | None) -> Do[Thread, StoreError]:
    if isinstance((yield from catch(SessionNotFound)(owned(session, owner))), SessionNotFound):
        return Thread()
    place = yield from following.at_end(session)
    view = place.views[session]
    records: list[Record] = []
    while more := (yield from service(Store).read(session, len(records), PAGE)):
        records += more
    del records[view.length :]
    questions = yield from approvals.questions(session)
    return Thread(view, place.cursor, place.at_rest or not view.history, records, questions)


@effect
def is_unowned_thread(session: str) -> Do[bool, StoreError]:
    """Whether an AG-UI client began it, and it was stored with no owner."""
    info = yield from catch(SessionNotFound)(owned(session, None))
    if isinstance(info, SessionNotFound) or info.owner is not None:
        return False
    first = yield from service(Store).read(session, 0, PAGE)
    return next((r.id for r in first if isinstance(r.entry, Prompted)), "").startswith(PREFIX)


@define
class Runs:
    """A client that aborts looks like one that reloads, so its run goes on until it asks anew."""

    _going: WeakValueDictionary[str, Launch[Any]] = Factory(WeakValueDictionary)
    _readers: Counter[str] = Factory(Counter)

    def add(self, run: StartedRun[Any]) -> None:
        self._going[run.session] = run._launch

    def has(self, session: str) -> bool:
        return bool((launch := self._going.get(session)) and not launch.over.is_set())

    @contextmanager
    def reading(self, session: str) -> Iterator[None]:
        self._readers[session] += 1
        try:
            yield
        finally:
            self._readers[session] -= 1
            if not self._readers[session]:
                del self._readers[session]

    async def stop_unread(self, session: str) -> None:
        with anyio.move_on_after(_LEAVING_SECONDS):
            while self._readers[session]:
                await anyio.sleep(0.01)
        if (launch := self._going.get(session)) and not self._readers[session]:
            await launch.cancel()
