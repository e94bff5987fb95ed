"""The machine that the built-in tools work on. Paths are written with `/`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeAlias

from attrs import frozen

from effectagent.domain import ToolError
from effectagent.kernel import Effect

Kind: TypeAlias = Literal["file", "folder", "link", "special", "missing"]


@frozen
class Location:
    """Where a path leads. All four paths are absolute."""

    path: str  # After `~`, `..` and symlinks.
    named: str  # The same, but with symlinks left as they were written.
    kind: Kind
    workspace: str
    home: str


class Files(Protocol):
    """All but `locate` take the `path` of a `Location`. Permissions are not checked here."""

    def locate(self, path: str) -> Effect[Location, ToolError]:
        """Resolve a path, which need not exist. A relative one starts at the workspace."""

    def entries(self, folder: str) -> Effect[Mapping[str, Kind], ToolError]:
        """What a folder holds, by name."""

    def read(self, path: str, start: int, size: int) -> Effect[bytes, ToolError]:
        """`size` bytes from `start`, or fewer at the end of the file."""

    def peek(self, paths: Sequence[str], size: int) -> Effect[list[bytes | None]]:
        """The first bytes of many files at once. None for one that cannot be read."""

    def write(
        self, path: str, data: bytes, replacing: bytes | None = None
    ) -> Effect[bool, ToolError]:
        """Write all or nothing, making folders. False if the file no longer holds `replacing`."""


@frozen
class Exit:
    """How a command ended."""

    output: str = ""  # Both streams, in the order written.
    status: int | None = 0  # None if it timed out.


class Shell(Protocol):
    def run(self, command: str, timeout: float) -> Effect[Exit, ToolError]:
        """Run a line of bash in the workspace, with no input, for at most so many seconds."""


class Confinement(Protocol):
    """Only the sandbox provides this."""

    def is_confined(self) -> Effect[bool]:
        """Whether a sandbox holds commands to the rules on files, so that they need no approval."""
