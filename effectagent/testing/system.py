"""Files and a shell that touch nothing real, for any runtime."""

import posixpath
from collections.abc import Callable, Mapping, Sequence

from effectagent.domain import ToolError
from effectagent.kernel import Effect, fail, succeed
from effectagent.services.system import Exit, Kind, Location

_HOME = "/home/user"


class MemoryFiles:
    """`Files` in memory. `files["a.txt"]` gives a file's text as it is now.

    Args:
        files: The contents to start with, by path.
        root: The working folder, where relative paths start.
    """

    def __init__(
        self, files: Mapping[str, str | bytes] | None = None, root: str = "/workspace"
    ) -> None:
        self.root = posixpath.normpath(posixpath.join("/", root))
        self.contents = {
            self._absolute(path): data.encode() if isinstance(data, str) else data
            for path, data in (files or {}).items()
        }

    def __getitem__(self, path: str) -> str:
        return self.contents[self._absolute(path)].decode()

    def __contains__(self, path: str) -> bool:
        return self._absolute(path) in self.contents

    def _absolute(self, path: str) -> str:
        if path.partition("/")[0] == "~":
            path = _HOME + path[1:]
        return "/" + posixpath.normpath(posixpath.join(self.root, path)).lstrip("/")

    def _below(self, folder: str) -> list[str]:
        start = folder.rstrip("/") + "/"
        return [path.removeprefix(start) for path in self.contents if path.startswith(start)]

    def _kind(self, path: str) -> Kind:
        if path in self.contents:
            return "file"
        return "folder" if path == self.root or self._below(path) else "missing"

    def locate(self, path: str) -> Effect[Location, ToolError]:
        path = self._absolute(path)
        return succeed(Location(path, path, self._kind(path), self.root, _HOME))

    def entries(self, folder: str) -> Effect[Mapping[str, Kind], ToolError]:
        if self._kind(folder) != "folder":
            return fail(ToolError(f"Cannot list {folder}: It is not a folder."))
        parts = (path.partition("/") for path in self._below(folder))
        found: dict[str, Kind] = {name: "folder" if more else "file" for name, more, _ in parts}
        return succeed(found)

    def read(self, path: str, start: int, size: int) -> Effect[bytes, ToolError]:
        if path not in self.contents:
            return fail(ToolError(f"Cannot read {path}: It is not a file."))
        return succeed(self.contents[path][start : start + size])

    def peek(self, paths: Sequence[str], size: int) -> Effect[list[bytes | None]]:
        return succeed([self.contents[p][:size] if p in self.contents else None for p in paths])

    def write(
        self, path: str, data: bytes, replacing: bytes | None = None
    ) -> Effect[bool, ToolError]:
        if self._kind(path) == "folder" or any(path.startswith(f"{p}/") for p in self.contents):
            return fail(ToolError(f"Cannot write {path}: A file or folder is in the way."))
        if replacing is not None and self.contents.get(path) != replacing:
            return succeed(False)
        self.contents[path] = data
        return succeed(True)


class ScriptedShell:
    """A `Shell` that answers from a mapping of commands, or from a function of the command.

    An answer is the output, or an `Exit`. `commands` lists what was run.
    """

    def __init__(
        self, script: Mapping[str, str | Exit] | Callable[[str], str | Exit] | None = None
    ) -> None:
        self._script = {} if script is None else script
        self.commands: list[str] = []

    def run(self, command: str, timeout: float) -> Effect[Exit, ToolError]:
        self.commands.append(command)
        if callable(self._script):
            answer = self._script(command)
        elif command in self._script:
            answer = self._script[command]
        else:
            answer = Exit(f"ScriptedShell has no {command!r}, only {list(self._script)}.", 127)
        return succeed(Exit(answer) if isinstance(answer, str) else answer)
