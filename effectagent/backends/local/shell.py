"""The real shell. A command has a session of its own, whose processes end when the call does."""

import codecs
import os
import shutil
import signal
from contextlib import suppress

from effectagent.backends.keys import provider_keys
from effectagent.domain import ToolError
from effectagent.features.jobs.services import Tail
from effectagent.kernel import effect, provided
from effectagent.services.system import Exit

_KEPT = 500_000  # Bytes at each end of the output.
_GRACE_SECONDS = 1  # For a job that is stopped.
_DRAIN_SECONDS = 0.5  # For what still holds the pipe when bash has ended.
# Nobody sits at a command's editor. This one ends at once, and leaves the text as it is.
_EDITORS = dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true")


def environment() -> dict[str, str]:
    """The variables of a command: ours, but for the model providers' keys."""
    keys = provider_keys()
    return {name: value for name, value in os.environ.items() if name not in keys} | _EDITORS


class LocalShell:
    """`Shell` on this machine, in `root`."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self._root = os.path.abspath(root)
        # Found once, so that no command can put its own on PATH for the next to start with.
        self._bash = shutil.which("bash") or "bash"

    @effect
    async def run(self, command: str, timeout: float) -> Exit:
        if os.name != "posix":
            raise ToolError("The bash tool needs Linux or macOS. On Windows, use WSL.")
        output = _Ends(await provided(Tail))
        try:
            status = await _execute([self._bash, "-c", "--", command], self._root, timeout, output)
        except (OSError, ValueError) as error:
            raise ToolError(f"Cannot start bash: {error}.") from None
        if output.tail:
            output.tail.written = output.text()
        return Exit(output.text(), status)


class _Ends:
    """The start and the end of a stream of any length. A job's `tail` gets it as it comes."""

    def __init__(self, tail: Tail | None = None) -> None:
        self.tail, self._kept, self._dropped = tail, bytearray(), 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes) -> None:
        if self.tail:
            self.tail.add(self._decoder.decode(data))
        self._kept += data
        if (excess := len(self._kept) - 2 * _KEPT) > 0:
            del self._kept[_KEPT : _KEPT + excess]
            self._dropped += excess

    def text(self) -> str:
        gap = f"\n[{self._dropped:,} bytes of output were dropped here.]\n" if self._dropped else ""
        return (self._kept[:_KEPT] + gap.encode() + self._kept[_KEPT:]).decode(errors="replace")


async def _execute(words: list[str], folder: str, seconds: float, output: _Ends) -> int | None:
    import subprocess

    import anyio

    async def drain() -> None:
        while True:
            await anyio.wait_readable(source)
            if not (data := source.read(1 << 16)):
                return
            output.add(data)

    # A pipe of our own: with one of asyncio's, `wait` lasts until every child has closed it.
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as source:
        # Shielded, or a cancellation could leave a process that we have no handle on.
        with open(writing, "wb") as sink, anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                words,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                cwd=folder,
                env=environment(),
                start_new_session=True,
            )
        status = None
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(drain)
                with anyio.move_on_after(seconds):
                    status = await process.wait()
                if status is None:  # A chance to remove lock files and the like.
                    _signal(process.pid, signal.SIGTERM)
                group.cancel_scope.deadline = anyio.current_time() + _DRAIN_SECONDS
        finally:
            if output.tail and process.returncode is None:  # Stopping is a server's usual end.
                _signal(process.pid, signal.SIGTERM)
                with anyio.move_on_after(_GRACE_SECONDS, shield=True):
                    await drain()
            _signal(process.pid, signal.SIGKILL)
            with anyio.move_on_after(5, shield=True):
                await process.wait()
        # A busy event loop may have let the deadline pass with output still in the pipe.
        os.set_blocking(reading, False)
        output.add(source.read(1 << 20) or b"")
    return status if status is None or status >= 0 else 128 - status


def _signal(session: int, number: int) -> None:
    """Reach each of its groups, where /proc lists them: `timeout` and `set -m` make new ones."""
    groups = {session}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with suppress(ProcessLookupError, PermissionError):
            if name.isdigit() and os.getsid(int(name)) == session:
                groups.add(os.getpgid(int(name)))
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
