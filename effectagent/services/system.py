"""The machine that an agent works on: its project, files and shell. Paths are written with `/`."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeAlias

from attrs import frozen

from effectagent.domain import Environment, Instructions, Skill, ToolError
from effectagent.kernel import Effect

Kind: TypeAlias = Literal["file", "folder", "link", "special", "missing"]


@frozen
class Location:
    """Where a path leads. All four of its paths are absolute.

    Attributes:
        path: The real path, after `~`, `..` and symbolic links.
        named: The same, but with symbolic links left as they were written.
        kind: What is there: "file", "folder", "link", "special" or "missing".
        workspace: The working folder.
        home: The user's home folder.
    """

    path: str
    named: str
    kind: Kind
    workspace: str
    home: str


class Files(Protocol):
    """The file system that the built-in tools work on. `MemoryFiles` is a double for it.

    Laws:

    - Paths are written with `/`. Every method but `locate` takes the `path` of a `Location`.
    - A write is whole or does not happen.
    - It checks no permission rules. The loop has judged the call before it gets here.
    """

    def locate(self, path: str) -> Effect[Location, ToolError]:
        """Resolve a path, which need not exist. A relative one starts at the workspace."""

    def entries(self, folder: str) -> Effect[Mapping[str, Kind], ToolError]:
        """Give the name and the kind of each thing in a folder."""

    def read(self, path: str, start: int, size: int) -> Effect[bytes, ToolError]:
        """Give `size` bytes from `start`, or fewer at the end of the file."""

    def peek(self, paths: Sequence[str], size: int) -> Effect[list[bytes | None]]:
        """Give the first `size` bytes of each file, or None for one that cannot be read."""

    def write(
        self, path: str, data: bytes, replacing: bytes | None = None
    ) -> Effect[bool, ToolError]:
        """Write a file, and make its folders if they are missing.

        If `replacing` is given and the file no longer holds it, write nothing and give False.
        """


@frozen
class Exit:
    """How a command ended. A `status` of None means that it timed out.

    `output` holds its standard output and standard error, in the order written.
    """

    output: str = ""
    status: int | None = 0


class Shell(Protocol):
    """Runs the commands of the `bash` tool. `ScriptedShell` is a double for it.

    Laws:

    - A command that fails or times out still gives an `Exit`. `ToolError` is for one that could not
      be run.
    - It checks no permission rules. The loop has judged the call before it gets here.
    """

    def run(self, command: str, timeout: float) -> Effect[Exit, ToolError]:
        """Run a line of bash in the workspace, with no input, for at most `timeout` seconds."""


class Project(Protocol):
    """What the system prompt says of the workspace: its folder, instructions and skills.

    Laws:

    - Only `skill` can fail. A file that cannot be read is left out of the other answers.
    - Instructions come in order, from the most general to the most specific.
    """

    def environment(self) -> Effect[Environment]:
        """Give the working folder and the platform."""

    def instructions(self) -> Effect[Sequence[Instructions]]:
        """Give the user's own instructions, then those from the repository's root downwards."""

    def instructions_for(self, path: str) -> Effect[Sequence[Instructions]]:
        """Give the instructions in the folders between the working folder and this file."""

    def skills(self) -> Effect[Sequence[Skill]]:
        """Give every skill, in the order of their names."""

    def skill(self, name: str) -> Effect[str, ToolError]:
        """Give the body of the skill with this name."""
