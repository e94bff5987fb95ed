"""What a workspace held at some moment, the log's entries on that, and where it is kept.

The entries are stored under the names of this module and of their classes, so those must stay.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias

from attrs import field, frozen

from effectagent.domain import RewindError, SessionInfo
from effectagent.domain.log import Own
from effectagent.kernel import Effect

Node: TypeAlias = str
"""What is at a path: "file MODE HASH", "link 777 HASH", "folder MODE", or one of the two below."""

NOTHING: Node = ""
LEFT_OUT: Node = "left-out"  # Ignored, very large or unreadable, with all that lies below it.
Change: TypeAlias = tuple[Node, Node]  # Before and after.


class Linked(str):
    """The node of a file with hard links. It equals the plain one, so links change no plan."""

    inode: int


def is_file(node: Node) -> bool:
    return node.startswith(("file", "link"))


def is_folder(node: Node) -> bool:
    return node.startswith("folder")


def with_folders(paths: Iterable[str]) -> set[str]:
    """The paths, and every folder above each."""
    found: set[str] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found


@frozen
class Snapshot:
    """Names the contents of a workspace at one moment."""

    workspace: str
    id: str  # Equal contents have equal ids. Empty if it could not be taken.
    order: int = 0  # Grows with each one taken, since parallel calls may log theirs out of turn.


@frozen
class Checkpointed(Own):
    """The workspace just before a call that may write, or, if `done`, just after it."""

    call: str  # The same in both of its marks.
    snapshot: Snapshot
    done: bool
    # A background command has marks of its own. These are the files that its line redirects to.
    job: tuple[str, ...] | None = None
    named: tuple[str, ...] = ()  # The files that the call said it would write.


@frozen
class Restoring(Own):
    """The workspace is about to be taken from `snapshot` to these states of its paths."""

    snapshot: Snapshot
    planned: Mapping[str, str] = field(hash=False)
    redo: bool = False  # It takes a rewind back.
    by_hand: bool = False  # It does so for files alone, which then count as the user's.


class Checkpoints(Protocol):
    """Paths are relative to the workspace. Which changes are safe is not decided here."""

    def take(
        self, owner: SessionInfo, workspace: str, also: Sequence[str] = ()
    ) -> Effect[Snapshot, RewindError]:
        """Record the workspace, with `also` even if ignored. It is kept while `owner` is."""

    def nodes(self, snapshot: Snapshot) -> Effect[Mapping[str, Node], RewindError]:
        """All that a snapshot holds."""

    def restore(self, workspace: str, changes: Mapping[str, Change]) -> Effect[None, RewindError]:
        """Make these changes. A kill leaves each file whole, unless it has hard links."""

    def diff(self, workspace: str, changes: Mapping[str, Change]) -> Effect[str, RewindError]:
        """The changes as a unified diff."""

    def share(self, owner: SessionInfo, other: SessionInfo) -> Effect[None, RewindError]:
        """Keep the snapshots of `owner` for `other` too."""

    def release(self, owner: SessionInfo) -> Effect[None, RewindError]:
        """Free what was kept for `owner` alone."""
