"""Doubles for files, the shell, the clock and people, and an interpreter made of them."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from attrs import define

from effectagent.backends.runtimes.simulation import EPOCH, is_assertion
from effectagent.backends.stores.memory import MemoryStore
from effectagent.domain import Question, Ruling, ToolError
from effectagent.kernel import Effect, Interpreter, around, effect, fail, mistake, provide, succeed
from effectagent.layers import retry
from effectagent.presets import core
from effectagent.services import Bugs, Exit, Files, Location, Model, Shell, Store
from effectagent.services.system import Kind

_HOME = "/home/user"


class MemoryFiles:
    """`Files` in memory. `files["a.txt"]` gives a file's text as it is now.

    It starts with `files`, by path. Relative paths start at `root`, the working folder.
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
        script = self._script
        if not (callable(script) or command in script):
            return succeed(Exit(f"ScriptedShell has no {command!r}, only {list(script)}.", 127))
        answer = script(command) if callable(script) else script[command]
        return succeed(Exit(answer) if isinstance(answer, str) else answer)


@define
class ManualClock:
    """A `Clock` on which sleeping takes no time. Set `time`, in epoch seconds, to move it."""

    time: float = EPOCH

    @effect
    def now(self) -> float:
        return self.time

    @effect
    def sleep(self, seconds: float) -> None:
        self.time += seconds


class ScriptedApproval:
    """An `Approval` that gives these decisions in turn, and "no" once they have run out.

    `questions` lists all that it was asked, in order.
    """

    def __init__(self, *decisions: Ruling | Literal["pause"]) -> None:
        self.questions: list[Question] = []
        self._decisions = iter(decisions)

    @effect
    def ask(self, question: Question) -> Ruling | Literal["pause"]:
        self.questions.append(question)
        return next(self._decisions, "no")


@around(Bugs.report)
def _asserting(inner: Bugs, message: str, error: BaseException) -> Effect[None]:
    """A test's `assert` in a tool must fail the test, and not become a result for the model."""
    if is_assertion(error):
        raise mistake(error)
    return inner.report(message, error)


def doubles(
    model: Model,
    *,
    files: MemoryFiles | Mapping[str, str | bytes] | None = None,
    shell: ScriptedShell | None = None,
    store: Store | None = None,
) -> Interpreter:
    """An interpreter for tests: the real agent loop, with retries, in a world that is in memory.

    It does no I/O, so `run_pure` can run it.

    Args:
        model: The model, usually a `ScriptedModel`.
        files: The workspace's files, by path.
        shell: Answers the `bash` tool. By default, every command fails.
        store: Keeps the sessions. The default is a new `MemoryStore`.
    """
    return core().add(
        provide(Model).value(model),
        provide(Store).value(store or MemoryStore()),
        provide(Files).value(files if isinstance(files, MemoryFiles) else MemoryFiles(files or {})),
        provide(Shell).value(shell or ScriptedShell({})),
        retry(),
        _asserting,
    )
