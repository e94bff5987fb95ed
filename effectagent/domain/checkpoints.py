"""What a workspace held at some moment, and what going back to such a moment did."""

from __future__ import annotations

from typing import TypeAlias

from attrs import frozen

from effectagent.domain.errors import RunError

Node: TypeAlias = str
"""What is at a path: "file MODE HASH", "link 777 HASH", "folder MODE", or one of the two below."""

NOTHING: Node = ""
LEFT_OUT: Node = "left-out"  # Ignored, very large or unreadable, with all that lies below it.
Change: TypeAlias = tuple[Node, Node]  # Before and after.


def is_folder(node: Node) -> bool:
    return node.startswith("folder")


@frozen
class Snapshot:
    """Names the contents of a workspace at one moment."""

    workspace: str
    id: str  # Equal contents have equal ids. Empty if it could not be taken.
    order: int = 0  # Grows with each one taken, since parallel calls may log theirs out of turn.


@frozen
class Rewind:
    """What `Agent.rewind` or `Agent.redo` did. Paths are relative to the workspace.

    Attributes:
        session: The id of the session, which a rewind does not change.
        turns: How many prompts the conversation holds now.
        prompt: The first prompt that was taken back, for the user to edit and send again.
        restored: The paths that were changed, made or removed.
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
