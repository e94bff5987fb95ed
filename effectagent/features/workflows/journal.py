"""What a workflow's log holds at each place, and how work is written to it.

Steps, agents' runs, questions and sleeps are calls, so every reader of a log shows them. The rest,
such as a look at the clock, is a `note`, and gives no event.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

from attrs import define

from effectagent.domain import Record, StoreError, ToolCall, ToolResult, View
from effectagent.domain.log import Answered, Called, Entry, Returned, Sound, Unknown
from effectagent.features.workflows.strands import Wait
from effectagent.features.workflows.values import dump_error
from effectagent.kernel import Do, service
from effectagent.services import Sessions, Store, ToolContext

_PAGE = 1000  # Entries to read at once, and between two snapshots.
_sessions, _store = service(Sessions), service(Store)


def note(key: str, **fields: object) -> Entry:
    """An entry that sets these fields of a `Slot`. With no class, it depends on no module."""
    return Unknown("workflow", {"key": key, **fields})


@define(eq=False)
class Slot:
    """What the log says of one place."""

    name: str
    arguments: str = ""
    time: float | None = None  # When the work began, if an earlier run began it.
    answered: float | None = None  # When its question was answered.
    is_open: bool = False  # It is in the log, and has no outcome.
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
    body: Callable[[Work, ToolContext], Any]
    slot: Slot
    start: Callable[[Any], Any]  # Makes a fiber under the layers that asked for it.
    repeatable: bool = True
    brief: bool = False  # It need not be in the log before it runs, which saves a write.
    seconds: float | None = None  # Only a timer has them.
    due: float = math.inf
    raised: Exception | None = None  # In this process, so that it keeps its traceback.

    def opening(self) -> list[Entry]:
        if self.slot.is_open or self.sort == "value":
            return []
        self.slot.is_open = True
        if self.sort == "deadline":
            return [note(self.key, name=self.call.name)]
        return [Called(self.key, self.call, started=not self.repeatable)]

    def closing(self, text: str, error: Exception | None = None) -> list[Entry]:
        key, call, slot, entries = self.key, self.call, self.slot, self.opening()
        slot.is_open, slot.text, self.raised = False, text, error
        if self.sort in ("deadline", "value"):
            return [note(key, name=call.name, text=text)]
        if error is not None:
            slot.error = dump_error(error)
            entries.append(note(key, error=slot.error, unsure=slot.unsure))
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
                self._read(record, position := position + 1)

    def _read(self, record: Record, position: int) -> None:
        slots = self.unclaimed
        match record.entry:
            case Called(key=key, call=call):
                slots[key] = Slot(call.name, call.arguments, record.time, is_open=True)
            case Returned(key=key, result=result) if slot := slots.get(key):
                slot.is_open, slot.position, slot.text = False, position, result.text
            case Answered(key=key) if slot := slots.get(key):
                slot.answered = record.time
            case Unknown("workflow", {"key": key, "name": name, "text": text}):
                slots[key] = Slot(name, position=position, text=text)
            case Unknown("workflow", {"key": key, "name": name}):
                slots[key] = Slot(name, time=record.time, is_open=True)
            case Unknown("workflow", {"key": key, "error": error, "unsure": unsure}):
                slots[key].error, slots[key].unsure = error, unsure
            case Unknown("workflow", {"again": keys}):
                for key in keys:
                    if (old := slots.pop(key, None)) and old.unsure:
                        slots[key] = Slot(old.name, old.arguments, old.time)

    def write(self, entries: list[Entry]) -> Do[None, StoreError]:
        """Only the run's driver writes outcomes, so the log has them in the order of their use."""
        for entry in entries:  # What a cancelled write left out goes again, under the same ids.
            self._unsaved[f"w{next(self._numbers)}"] = entry
        if self._unsaved:
            self.view = yield from _sessions.append(self.view.info.id, self._unsaved)
            self._unsaved = Sound()
            if self.view.length - self._saved >= _PAGE:
                self._saved = self.view.length
                yield from _store.save(self.view)
