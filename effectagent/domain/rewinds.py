"""What going back to an earlier turn did."""

from __future__ import annotations

from attrs import frozen

from effectagent.domain.errors import RunError


@frozen
class Rewind:
    """What `Agent.rewind` or `Agent.redo` did. Paths are relative to the workspace.

    Attributes:
        session: The id of the session, which a rewind does not change.
        turns: How many prompts the conversation holds now.
        prompt: The first prompt that was taken back, for the user to edit and send again.
        restored: The paths that were changed, made or removed. What they held is kept.
        left_out: What no checkpoint holds, since it is ignored, very large or unreadable.
        warnings: Why some other changes could not be taken back.
    """

    session: str
    turns: int
    prompt: str = ""
    restored: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@frozen(auto_exc=False)
class RewindError(RunError):
    """A session or its files cannot be taken back.

    Attributes:
        conflicts: The files that have changed since the run touched them. If there are any, nothing
            was changed, and `force` would overwrite them.
    """

    conflicts: tuple[str, ...] = ()
