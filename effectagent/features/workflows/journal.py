"""What a workflow's log holds at each place, and how work is written to it.

Steps, agents' runs, questions and sleeps are calls, so every reader of a log shows them. The rest,
such as a look at the clock, is `Noted`, and gives no event.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

from attrs import define, frozen

from effectagent.domain import Record, StoreError, ToolCall, ToolResult, View
from effectagent.domain.log import Answered, Called, Entry, Own, Returned, Sound
from effectagent.features.workflows.strands import Wait
from effectagent.features.workflows.values import dump_error
from effectagent.kernel import Do, Effect, service
from effectagent.services import Sessions, Store, ToolContext

_PAGE = 1000
_SNAPSHOT_EVERY = 1000  # Entries. A run that resumes then folds few of them.
_sessions, _store = service(Sessions), service(Store)


@frozen
class Noted(Own):
    key: str
    kind: Literal["began", "gave", "raised", "unsure", "again"]
    name: str = ""
    text: str = ""


@define(eq=False)
class Slot:
    """What the log says of one place."""

    name: str
    arguments: str = ""
    time: float | None = None  # When the work began, if an earlier run began it.
    answered: float | None = None  # When its question was answered.
    is_open: bool = True  # It is in the log, and has no outcome.
    position: int = 0  # Of its outcome.
    text: str = ""
    error: str = ""  # As `dump_error` wrote it.
    unsure: bool = False  # It failed, but may have taken effect.


@define(eq=False)
class Work(Wait):
    """What a workflow asks for at one place. Its `body` gives its result as JSON."""

    key: str
    call: ToolCall
    sort: Literal["step", "run", "question", "sleep", "deadline", "value"]
    body: Callable[[Work, ToolContext], Effect[str, Any]]
    slot: Slot
    start: Callable[[Effect[Any, Any]], Any]  # Makes a fiber under the layers that asked for it.
    repeatable: bool = True
    brief: bool = False  # It need not be in the log before it runs, which saves a write.
    seconds: float = 0
    due: float = math.inf
    raised: Exception | None = None  # In this process, so that it keeps its traceback.

    @property
    def is_quiet(self) -> bool:
        return self.sort in ("deadline", "value")

    @property
    def is_timer(self) -> bool:
        return self.sort in ("sleep", "deadline")

    @property
    def takes_slot(self) -> bool:
        return self.sort != "deadline"

    def opening(self) -> list[Entry]:
        if self.slot.is_open:
            return []
        self.slot.is_open = True
        if self.is_quiet:
            return [Noted(self.key, "began", self.call.name)]
        return [Called(self.key, self.call, started=not self.repeatable)]

    def closing(self, text: str, error: Exception | None = None) -> list[Entry]:
        key, call, slot = self.key, self.call, self.slot
        entries = [] if self.is_quiet else self.opening()
        slot.is_open, slot.text, self.raised = False, text, error
        if self.is_quiet:
            return [Noted(key, "gave", call.name, text)]
        if error is not None:
            slot.error = dump_error(error)
            entries.append(Noted(key, "unsure" if slot.unsure else "raised", text=slot.error))
        return [*entries, Returned(key, ToolResult(call.id, call.name, text, error is not None))]


class Journal:
    def __init__(self, view: View) -> None:
        self.view, self._saved = view, view.length
        self._numbers, self._unsaved = itertools.count(view.length), Sound()
        self.unclaimed: dict[str, Slot] = {}  # The places that the program has yet to reach.

    def load(self) -> Do[None, StoreError]:
        position = 0
        while records := (yield from _store.read(self.view.info.id, position, _PAGE)):
            for record in records:
                position += 1
                self._note(record, position)

    def _note(self, record: Record, position: int) -> None:
        slots = self.unclaimed
        match record.entry:
            case Called(key=key, call=call):
                slots[key] = Slot(call.name, call.arguments, record.time)
            case Returned(key=key, result=result) if key in slots:
                slot = slots[key]
                slot.is_open, slot.position, slot.text = False, position, result.text
            case Answered(key=key) if key in slots:
                slots[key].answered = record.time
            case Noted(key=key, kind="began", name=name):
                slots[key] = Slot(name, time=record.time)
            case Noted(key=key, kind="gave", name=name, text=text):
                slots[key] = Slot(name, is_open=False, position=position, text=text)
            case Noted(key=key, kind="raised" | "unsure" as kind, text=text) if key in slots:
                slots[key].error, slots[key].unsure = text, kind == "unsure"
            case Noted(key=key, kind="again") if (old := slots.pop(key, None)) and old.unsure:
                slots[key] = Slot(old.name, old.arguments, old.time, is_open=False)

    def write(self, entries: list[Entry]) -> Do[None, StoreError]:
        """Only the run's driver writes outcomes, so the log has them in the order of their use."""
        # What a cancelled write may have left out goes with the next one, under the same ids.
        self._unsaved.update((f"w{next(self._numbers)}", entry) for entry in entries)
        if self._unsaved:
            self.view = yield from _sessions.append(self.view.info.id, self._unsaved)
            self._unsaved = Sound()
            if self.view.length - self._saved >= _SNAPSHOT_EVERY:
                self._saved = self.view.length
                yield from _store.save(self.view)
