"""Where a world's choices come from.

Each call of the model is its tool, a roll of bytes for all that will befall it, and the ranks of
three arguments. Zero is always the calmest, and a roll of zeros leaves the call out, which is how
shrinking removes one. What a run has shown so far steers how a choice is made, but never what it
means, or shrinking one would change the rest. They are drawn with no strategy around them, since
Hypothesis would otherwise spend five examples in six on near copies of the one before.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import blake2b
from itertools import count
from typing import Any

from hypothesis.control import current_build_context
from hypothesis.strategies import SearchStrategy

from effectagent.kernel import mistake
from effectagent.kernel.effects import T

KEEP, HOW, COPIES, CALL_LUCK, REPLY_LUCK, WRITE_LUCK, ANSWER, _RANKS = range(8)  # A roll's bytes.
_ROLL = 14


class Dice:
    def __init__(self) -> None:
        self._data = current_build_context().data
        self.stopped: BaseException | None = None  # Set once Hypothesis has ended the example.
        self._labels = count(1)
        self._habit = cache(self.chance)
        self._salt = self.roll(3)

    def roll(self, size: int = _ROLL) -> bytes:
        # A span is zeroed in one try, and one with a label of its own is never copied.
        self._drawn(self._data.start_span, next(self._labels))
        rolled = self._drawn(self._data.draw_bytes, size, size)
        self._data.stop_span()
        return rolled

    def index(self, weights: Sequence[float]) -> int:
        shares = {n: 0.999 * weight / sum(weights) for n, weight in enumerate(weights[:255])}
        return self._drawn(self._data.draw_integer, 0, len(weights) - 1, weights=shares)

    def steered(self, wanted: int) -> int:
        """`wanted`, as a choice that Hypothesis can shrink."""
        return self._drawn(self._data.draw_integer, 0, 255, weights={min(wanted, 255): 0.999})

    def draw(self, strategy: SearchStrategy[T]) -> T:
        return self._drawn(lambda: self._data.draw(strategy))

    def _drawn(self, how: Callable[..., T], *args: Any, **options: Any) -> T:
        try:
            return how(*args, **options)
        except BaseException as stop:
            self.stopped = self.stopped or mistake(stop)
            raise self.stopped from None

    def chance(self, *key: object) -> float:
        """A number between 0 and 1 that is the same for this key, all through this world."""
        digest = blake2b(repr(key).encode(), digest_size=6, key=self._salt).digest()
        return (int.from_bytes(digest) + 0.5) / 2**48

    def habit(self, name: str, *options: T) -> T:
        """Worlds that each lean one way find more than worlds that all do a bit of everything."""
        return options[int(self._habit(name) * len(options))]

    def rank(self, roll: bytes, position: int = 0) -> int:
        """0 for the plainest value, 1 for this world's favourite, and higher for any other."""
        byte = roll[_RANKS + position % (_ROLL - _RANKS)]
        fickle = self.habit("fickle", 0.1, 0.4, 0.9)
        return 0 if byte < 32 else 1 + int(math.log((256 - byte) / 224, fickle))


def among(byte: int, share: float, options: Sequence[T]) -> T | None:
    """One of the options for this share of all bytes, the highest. None for the others."""
    above = byte - 256 * (1 - share)
    return options[int(above / (256 * share) * len(options))] if above >= 0 else None
