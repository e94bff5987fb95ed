"""The messages that the model sees, as an immutable sequence that grows in constant time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, TypeVar, overload

from attrs import frozen

from effectagent.domain.messages import AssistantMessage, Message

T = TypeVar("T")


@frozen
class Item:
    """One message that the model sees, as `View.history` holds it.

    Attributes:
        id: The id of the log entry that it comes from. `recall` takes this id.
        message: The message as the model sees it now.
        tokens: Its estimated size.
        position: The place of its entry in the log, counted from 1.
        shown: Whether the model sees it whole, clipped to its ends, or as a placeholder.
        protected: It is never pruned. That holds for the user's words and loaded instructions.
    """

    id: str
    message: Message
    tokens: int
    position: int = 0
    shown: Literal["whole", "clipped", "hidden"] = "whole"
    protected: bool = False

    @property
    def is_reply(self) -> bool:
        """Whether the model wrote it."""
        return isinstance(self.message, AssistantMessage)


class _Prefix(Sequence[T]):
    """The first `length` values of a list that only grows."""

    __slots__ = ("_length", "_values")

    def __init__(self, values: list[T], length: int) -> None:
        self._values, self._length = values, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return islice(self._values, self._length)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if self._length == len(self._values):
            return self._values[index]
        at = range(self._length)[index]
        return self._values[at] if isinstance(at, int) else [self._values[i] for i in at]

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Prefix | list | tuple) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(list(self))


class Said(list[Message]):
    """The messages that the versions of a history share, and what is known about them."""

    def __init__(self) -> None:
        self.calls: dict[str, int] = {}  # Where each id first occurs.
        self.checked = 0  # So many were found valid, with no call left open.


class Messages(_Prefix[Message]):
    """The messages of a history. The log vouches that they are valid to send."""

    __slots__ = ()
    _values: Said


class History(_Prefix[Item]):
    """Versions share their lists. Growing any but the newest version copies it first."""

    __slots__ = ("_messages", "tokens")

    def __init__(self, items: Iterable[Item] = ()) -> None:
        super().__init__([], 0)
        self._messages = Said()
        self.tokens = 0
        self._grow(items)

    def plus(self, items: Iterable[Item]) -> History:
        if self._length < len(self._values):
            return History((*self, *items))
        grown = History.__new__(History)
        grown._values, grown._messages, grown.tokens = self._values, self._messages, self.tokens
        grown._grow(items)
        return grown

    def _grow(self, items: Iterable[Item]) -> None:
        for item in items:
            if isinstance(message := item.message, AssistantMessage):
                for call in message.calls:
                    self._messages.calls.setdefault(call.id, len(self._values))
            self._values.append(item)
            self._messages.append(message)
            self.tokens += item.tokens
        self._length = len(self._values)

    @property
    def messages(self) -> Sequence[Message]:
        return Messages(self._messages, self._length)

    @property
    def ends_in_reply(self) -> bool:
        return self._length > 0 and isinstance(self._messages[self._length - 1], AssistantMessage)

    def has_call(self, call_id: str) -> bool:
        return self._messages.calls.get(call_id, self._length) < self._length
