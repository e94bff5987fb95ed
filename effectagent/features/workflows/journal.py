"""What a workflow's log holds at each place, and how work is written to it.

Steps, agents' runs, questions and sleeps are calls, so every reader of a log shows them. The rest,
such as a look at the clock, is a `note`, and gives no event.
"""

from __future__ import annotations

import copy
import itertools
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import blake2b
from typing import Any, Literal

import msgspec
from attrs import define, fields_dict, frozen, has

from effectagent.domain import Record, RunError, StoreError, ToolCall, ToolResult, View
from effectagent.domain.log import Answered, Called, Entry, Returned, Sound, Unknown
from effectagent.features.function_tools.schema import Shape
from effectagent.features.function_tools.values import check_whole, quoted, rebuilt, to_json
from effectagent.features.workflows.strands import Wait
from effectagent.kernel import Do, mistake, service
from effectagent.services import Sessions, Store, ToolContext

_SHOWN = 2000  # Characters of a step's arguments. A digest stands for the rest.
_PLAIN = (str, int, float, bool, type(None))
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


# Arguments, results and errors as text, and back again.


@frozen(auto_exc=False)
class StepFailed(RunError):
    """The workflow's step that `step` names raised an exception, or its question was refused."""

    step: str = ""


@frozen(auto_exc=False)
class WorkflowChanged(RunError):
    """A workflow's code no longer fits what its log has for `step`. Nothing has run."""

    step: str = ""


class Kind:
    """A declared type, whose values go through the log as JSON."""

    def __init__(self, hint: Any) -> None:
        self.shape, self._bare = Shape[Any](hint), hint is Any
        if '"writeOnly": true' in (schema := json.dumps(self.shape.schema, sort_keys=True)):
            advice = "read it inside the step that needs it"
            raise mistake(TypeError(f"a log cannot keep the secret in {hint!r:.80}: {advice}"))
        KINDS[schema] = self

    def dump(self, value: Any, name: str) -> str:
        """Fail now for a value that a later run would not get back."""
        try:
            check_whole(value, back := self.shape.decode(text := self.shape.encode(value)))
        except Exception as error:  # As a step's own error, it would let the step run again.
            raise mistake(TypeError(f"{name} does not fit its declared type: {error}")) from None
        if self._bare and back != value:
            raise mistake(TypeError(f"declare the type of {name}, so that it comes back the same"))
        return text

    def load(self, text: str, name: str) -> Any:
        try:
            return self.shape.decode(text)
        except ValueError as error:
            problem = f"what is stored for {name} no longer fits its declared type: {error}"
            raise mistake(WorkflowChanged(problem, name)) from None


KINDS: dict[str, Kind] = {}
"""Those that this process has met, by their schemas, to check an answer when it is given."""

kind_of: Callable[[Any], Kind] = lru_cache(maxsize=1024)(Kind)
for _hint in _PLAIN:
    kind_of(_hint)


def described(arguments: Any) -> str:
    """Arguments as JSON, to show them and to tell whether a later run has the same ones."""
    encode = partial(to_json, hook=_opaque, order="deterministic")
    try:
        text = encode(arguments)
    except (TypeError, UnicodeError):  # It sorts only keys that are text, and sets of one kind.
        text = encode(rebuilt(arguments, _sortable))
    if len(text) <= _SHOWN:
        return quoted(text)
    digest = blake2b(text.encode(), digest_size=16).hexdigest()
    return json.dumps({"start": text[:_SHOWN], "digest": digest})


def copied(value: Any) -> Any:
    """A copy of data, for a step: a later run would not see what it changed. A client is shared."""
    if type(value) not in _PLAIN:
        with suppress(TypeError, AttributeError):
            msgspec.json.encode(value, enc_hook=lambda model: model.model_dump())
            return copy.deepcopy(value)
    return value


def _sortable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {described(key): part for key, part in value.items()}
    if isinstance(value, str):  # A file's name may hold bytes that are no text.
        return value.encode(errors="backslashreplace").decode()
    return sorted(map(described, value)) if isinstance(value, set | frozenset) else value


def _opaque(value: Any) -> Any:
    """An object with no JSON form, such as a client, is new in each process."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    is_plain = isinstance(value, str | int | float) or hasattr(value, "__fspath__")
    return str(value) if is_plain else f"<{type(value).__name__}>"


def dump_error(error: Any) -> str:
    """Its classes by name, and those of its attributes that JSON can hold."""
    names = [*vars(error), *(fields_dict(kind) if has(kind := type(error)) else ())]
    names += ["filename"] if getattr(error, "filename", None) else []  # Not among `args`.
    fields = {name: getattr(error, name) for name in (*names, "args")}
    if isinstance(error, ExceptionGroup):
        fields["args"] = error.message, list(map(dump_error, error.exceptions))
    elif hasattr(error, "from_exception_data"):  # pydantic's, which has no other constructor.
        fields["args"] = error.title, error.errors()
    parts = [[_name(each) for each in kind.__mro__], fields, str(error)]
    return json.dumps(parts, default=lambda _: None, skipkeys=True)


def load_error(text: str) -> Exception:
    """The error, of the nearest class that this process has and can build."""
    (names, fields, words), known = json.loads(text), _classes(Exception)
    if _name(ExceptionGroup) in names:
        fields["args"][1] = list(map(load_error, fields["args"][1]))

    def built(kind: Any) -> Exception:  # The parameters of `__init__` need not be the `args`.
        make = _invalid if hasattr(kind, "from_exception_data") else kind.__new__
        error: Exception = make(kind, *fields["args"])
        for name, value in fields.items():
            object.__setattr__(error, name, value)
        return error

    for kind in [known[name] for name in names if name in known]:
        with suppress(Exception):
            if str(error := built(kind)) == words:
                return error
        with suppress(Exception):  # Its words come from something that was not stored.
            return built(type(kind.__name__, (kind,), {"__str__": lambda _: words}))
    return Exception(words)


def _invalid(kind: Any, title: str, errors: list[Any]) -> Any:
    from pydantic_core import PydanticCustomError as Error

    typed = [each | {"type": Error(each["type"], each["msg"], each.get("ctx"))} for each in errors]
    return kind.from_exception_data(title, typed)


def _classes(base: type[Exception]) -> dict[str, type]:
    """Only classes that are loaded, since a stored name must never make us import anything."""
    found = {_name(base): base}
    for kind in base.__subclasses__():
        found |= _classes(kind)
    return found


def _name(kind: type) -> str:
    is_ours = kind.__module__.startswith("effectagent.")  # Those may move between versions.
    return f"{'' if is_ours else kind.__module__}:{kind.__qualname__}"
