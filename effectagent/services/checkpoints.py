"""Where the states of workspaces are kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from effectagent.domain import SessionInfo
from effectagent.domain.checkpoints import Change, Node, RewindError, Snapshot
from effectagent.kernel import Effect


class Checkpoints(Protocol):
    """Paths are relative to the workspace. Which changes are safe is not decided here."""

    def take(
        self, owner: SessionInfo, workspace: str, also: Sequence[str] = ()
    ) -> Effect[Snapshot, RewindError]:
        """Record the workspace, with `also` even if ignored. It is kept while `owner` is."""

    def nodes(self, snapshot: Snapshot) -> Effect[Mapping[str, Node], RewindError]:
        """All that a snapshot holds."""

    def restore(self, workspace: str, changes: Mapping[str, Change]) -> Effect[None, RewindError]:
        """Make these changes. A kill leaves each file whole, as it was or as it should be."""

    def diff(self, workspace: str, changes: Mapping[str, Change]) -> Effect[str, RewindError]:
        """The changes as a unified diff."""

    def share(self, owner: SessionInfo, other: SessionInfo) -> Effect[None, RewindError]:
        """Keep the snapshots of `owner` for `other` too."""

    def release(self, owner: SessionInfo) -> Effect[None, RewindError]:
        """Free what was kept for `owner` alone."""
