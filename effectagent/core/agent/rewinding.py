"""Going back to an earlier turn, and forward again."""

from __future__ import annotations

from effectagent.core.agent.operation import Operation, Operations
from effectagent.core.session import rewinding
from effectagent.core.session.owners import as_owner
from effectagent.domain import Rewind, RunError


class Rewinding(Operations):
    __slots__ = ()

    def rewind(
        self,
        session: str,
        turn: int | None = None,
        *,
        keep_files: bool = False,
        force: bool = False,
        owner: str | None = None,
    ) -> Operation[Rewind, RunError]:
        """Go back to just before a prompt. The `checkpoints` layer takes the files back too.

        It fails with a `RewindError`, and changes nothing, if a file that the run touched has
        changed since.

        Args:
            turn: Which prompt, counted from 1. The default is the last.
            keep_files: Rewind the conversation alone.
            force: Overwrite such files. `redo` can still bring them back.
        """
        if turn is not None and type(turn) is not int:
            raise TypeError(f"turn is a whole number, not {turn!r:.60}")
        work = rewinding.rewind(session, turn, keep_files=keep_files, force=force)
        return self._operation(as_owner(owner, session, work))

    def redo(
        self, session: str, *, force: bool = False, owner: str | None = None
    ) -> Operation[Rewind, RunError]:
        """Take back the latest rewind, unless the conversation has gone on since."""
        return self._operation(as_owner(owner, session, rewinding.redo(session, force=force)))
