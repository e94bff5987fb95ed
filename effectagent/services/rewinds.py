"""Taking a session back to an earlier turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from attrs import field, frozen

from effectagent.domain import Record, Rewind, RunError, View
from effectagent.kernel import Effect


@frozen
class Move:
    """A rewind or a redo that has yet to be made.

    Attributes:
        view: The session as it is.
        records: Its whole log.
        to: It is to be as it was after this many entries. None if there is nowhere to go.
        prompt: The first prompt that is taken back.
        redo: It takes an earlier rewind back.
        keep_files: Only the conversation is to move.
        force: Overwrite what has changed since.
    """

    view: View = field(repr=False)
    records: Sequence[Record] = field(repr=False, hash=False)
    to: int | None
    prompt: str = ""
    redo: bool = False
    keep_files: bool = False
    force: bool = False


class Rewinds(Protocol):
    """Moves the conversation. Wrap `move` to take back what its calls did, as `checkpoints` does.

    Laws:

    - The caller of `move` is the session's one writer.
    - A layer does its own work first. Then a move that was cut short can be made again.
    """

    def plan(self, session: str, turn: int | None) -> Effect[Move, RunError]:
        """Give the move to just before a prompt, which is by default the last. Change nothing."""

    def move(self, move: Move) -> Effect[Rewind, RunError]:
        """Make a move."""
