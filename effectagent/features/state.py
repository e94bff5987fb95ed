"""`State`: typed values in a session's log."""

from __future__ import annotations

import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec.json import decode, encode
from typing_extensions import TypeForm

from effectagent import Reader
from effectagent.domain import StoreError, Usage, View
from effectagent.domain.log import Changed, Spent
from effectagent.features.function_tools.schema import Shape
from effectagent.features.function_tools.values import check_whole
from effectagent.kernel import Do, Effect, Entropy, Place, at_once, effect, placed, service
from effectagent.rules import patched
from effectagent.services import Sessions, Store, ToolContext

T = TypeVar("T")
V = TypeVar("V")

_MASK = '"**********"'  # How pydantic writes a secret, unless a serializer reveals it.
_sessions, _store = service(Sessions), service(Store)


class State(Generic[T]):
    """A typed value that each session keeps in its log.

    ```python
    from effectagent import State, ToolContext

    basket = State("basket", list[str], default=[])


    async def add(context: ToolContext, item: str) -> str:
        await basket.update(context.view.info.id, lambda items: [*items, item])
        return f"It holds {len(basket.of(context.view)) + 1} items."
    ```

    It survives a crash, a summary and a fork, and a rewind takes it back. The model does not see
    it. Each change gives a `StateChanged` event.

    Args:
        name: What it is stored under.
        kind: Its type. Its values must have a JSON form, as dataclasses and pydantic models do.
        default: Its value until it is first changed.
        note: Makes a text of the value, which every summary then repeats to the model.
        briefing: The system prompt or the list of tools depends on it, so a change makes them anew.
    """

    def __init__(
        self,
        name: str,
        kind: TypeForm[T],
        *,
        default: T,
        note: Callable[[T], str] | None = None,
        briefing: bool = False,
    ) -> None:
        self._name, self._note, self._briefing = name, note, briefing
        self._shape = Shape[T](kind)
        self._default = self._stored(default)

    def of(self, view: View) -> T:
        """The value in this view. It is a copy, so changing it changes nothing else."""
        return self._typed(encode(self._data(view)).decode())

    def get(self, session: str) -> Effect[T, StoreError]:
        """The value as it is now."""
        return _sessions.view(session).map(self.of)

    def update(self, session: str, change: Callable[[T], T]) -> Effect[None, StoreError]:
        """Store what `change` makes of the latest value. A plain tool calls it with no `await`.

        `change` may be called more than once, so it must do nothing else. A tool call or a step
        that runs again skips the updates that it had made.
        """

        def patch(view: View) -> Any:
            return _difference(self._data(view), self._stored(change(self.of(view))))

        return self._write(session, patch)

    def put(
        self: State[dict[str, V]], session: str, key: str, value: V
    ) -> Effect[None, StoreError]:
        """Set one key of a dict, without reading or checking the others."""
        data = self._stored({key: value})
        patch = [{"op": "add", "path": below("", key), "value": data[key]} for key in data]
        return self._write(session, lambda _: patch, blind=self._note is None)

    def _data(self, view: View) -> Any:
        return view.state.get(self._name, self._default)

    def _stored(self, value: T) -> Any:
        """The value as JSON data. It is read back first, which makes a "5" the `int` 5."""
        check_whole(value, back := self._typed(text := self._shape.encode(value)))
        if _MASK in text and back != value:
            raise TypeError(f"the log cannot keep the secret in {self._name!r}: pass it in `deps`")
        return decode(text if back == value else self._shape.encode(back))

    def _typed(self, text: str) -> T:
        try:
            return self._shape.decode(text)
        except ValueError as error:
            raise TypeError(f"a value does not fit the state {self._name!r}: {error}") from None

    def _write(
        self, session: str, patch: Callable[[View], Any], blind: bool = False
    ) -> Effect[None, StoreError]:
        def entry(view: View, by: tuple[str, int] | None) -> Changed:
            changes: tuple[Mapping[str, Any], ...] = tuple(patch(view))
            # A reader may not know the default. A lookup would apply the patches that wait.
            if first := self._name not in set(view.state):
                changes = ({"op": "add", "path": "", "value": patched(self._default, changes)},)
            note = self._note and self._note(
                self._typed(encode(patched(self._data(view), changes)).decode())
            )
            after = None if blind and not first else view.changed.get(self._name, 0)
            rebrief = self._briefing and bool(changes)
            return Changed(self._name, changes, after, view.length, note, rebrief, by)

        def commit() -> Do[None, StoreError]:
            forgotten.detach()
            while not (yield from placed(partial(_commit, session, self._name, entry))):
                pass

        problem = f"a change of the state {self._name!r} was never awaited, so it is not stored"
        forgotten = weakref.finalize(commit, warnings.warn, problem, RuntimeWarning, 2)
        return at_once(effect(commit)())


def _difference(old: Any, new: Any, path: str = "") -> Iterator[dict[str, Any]]:
    """The operations that turn `old` into `new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        rest = iter(old)  # Order counts: from the first key out of place, all are added anew.
        kept = set(itertools.takewhile(lambda key: key in rest, new))
        yield from ({"op": "remove", "path": below(path, key)} for key in old if key not in kept)
        for key, value in new.items():
            if key not in kept:
                yield {"op": "add", "path": below(path, key), "value": value}
            elif encode(old[key]) != encode(value):  # As text, since 1 == True.
                yield from _difference(old[key], value, below(path, key))
    elif isinstance(old, list) and isinstance(new, list) and encode(new[: len(old)]) == encode(old):
        yield from ({"op": "add", "path": f"{path}/-", "value": item} for item in new[len(old) :])
    elif encode(old) != encode(new):
        yield {"op": "replace", "path": path, "value": new}


def below(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"


@effect
def _commit(
    session: str, state: str, entry: Callable[[View, Any], Changed], place: Place | None
) -> Do[bool, StoreError]:
    """Append until an entry counts. Ids follow from the place, so a second run finds its own.

    False says that the place was another state's, whose update this run has left out.
    """
    view, by = (yield from _sessions.view(session)), None
    failed_from = math.inf  # Its changes from this position on are of a try that raised.
    if place and isinstance(call := place.scope, ToolContext):
        # A fork's root has another id, and a new session may have that of a deleted one.
        tree = "" if (own := call.view.info).root == view.info.root else f"{own.root}@{own.created}"
        name = f"{tree}{own.id.removeprefix(own.root)}/{call.key}#{place.path}"
        failed_from = call.view.length if own.id == session else math.inf
        for each in call.view.calls:
            if f"{call.key}.".startswith(f"{each.key}."):  # A step may be part of a call.
                by = each.key, max([call.view.length, *call.view.changed.values()])
                # A retry keeps its view, and a failed step is opened anew, with a higher number.
                failed_from = 0 if each.asked > call.view.saw.get(each.key, -1) else failed_from
        if by and own.id != session:  # It is the call's own session that must know what it saw.
            mark, by = {f"saw{by[0]}": Changed("", by=by)}, None
            yield from _sessions.append(own.id, mark)
    else:
        name, place = (yield from _fresh(view)), None
    for id in (f"state{name}-{attempt}" for attempt in itertools.count()):
        if not (stored := place and (yield from _store.get(session, id))):
            view = yield from _sessions.append(session, {id: (change := entry(view, by))})
        elif isinstance(stored.entry, Changed) and (change := stored.entry).name != state:
            return False
        elif change.seen >= failed_from and not _repeats(entry, view, change):
            saved = yield from _store.load(session)
            reader = Reader(saved if saved and saved.length <= change.seen else view.info)
            if not _repeats(entry, (yield from reader.skip(change.seen)), change):
                continue  # That try made another change here, such as to say that it failed.
        if change.after is None or (yield from counted_at(session, id, change)) is not None:
            break
        view = yield from _sessions.view(session)
    return True


def _repeats(entry: Callable[[View, Any], Changed], view: View, change: Changed) -> bool:
    with suppress(Exception):  # It may need what the state does not hold in this view.
        return entry(view, None).patch == change.patch
    return False


def counted_at(session: str, id: str, change: Changed) -> Do[int | None, StoreError]:
    """Where a change stands in the log. Of those that build on one value, only the first counts."""
    rivals = () if change.after is None else ((change.name, change.after), (change.name, None))
    for at, each in enumerate((yield from _store.read(session, change.seen)), change.seen):
        if each.id == id:
            return at
        if isinstance(each.entry, Changed) and (each.entry.name, each.entry.after) in rivals:
            break
    return None


@effect
def charge(session: str, usage: Usage) -> Do[None, StoreError]:
    """Add to a session what a model call on the side has taken, so that usage and budgets count it.

    A layer around `Model.complete` finds the session in `request.source.session`.
    """
    name = yield from _fresh((yield from _sessions.view(session)))
    yield from _sessions.append(session, {f"spent{name}": Spent(usage)})


def _fresh(view: View) -> Do[str]:
    """A name that no entry has. A simulation draws the same tokens in every run."""
    return f"{view.length}-{(yield from service(Entropy).token())}"
