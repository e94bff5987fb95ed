"""Recordings as files: a header, then one line of JSON for each call, written as it ends."""

import asyncio
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import anyio

from effectagent.backends import codec
from effectagent.backends.runtimes.live import asyncio_task
from effectagent.domain.policy import SUMMARY_PROMPT
from effectagent.features.replay.matching import Matcher
from effectagent.features.replay.recording import recording
from effectagent.features.replay.replaying import replaying
from effectagent.features.replay.tape import FORMAT, Exchange
from effectagent.features.subagents import EXPLORE
from effectagent.features.tool_search import FINDER
from effectagent.kernel import Layer
from effectagent.tool_names import BUILTIN

_HEADER = "effectagent_recording"
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
# Such as "postgres" or a limit of tokens. Hiding these would garble ordinary text.
_PLACEHOLDER = re.compile(r".{0,7}|[a-z]{,11}|\d+", re.DOTALL)


def record(path: str | os.PathLike[str]) -> Layer:
    """Write the calls to models, tools, steps and approvals to a file. Add this layer last.

    It replaces an earlier recording once a call has succeeded, so a run that cannot start loses
    nothing. It raises `ValueError` on any other file.
    """
    file, redact = Path(path).absolute(), _redactor()
    unwritten = [json.dumps({_HEADER: FORMAT}), codec.encode(_stamp())]
    old = file.is_file() and file.stat().st_size > 0
    if file.is_file():
        with file.open("r+b") as start:
            if old and _HEADER.encode() not in start.read(100):
                raise ValueError(f"{path} holds something else than a recording: choose a new file")
        file.chmod(0o600)

    def flush() -> None:
        nonlocal old
        file.touch(0o600)  # It holds the whole conversation.
        with file.open("w" if old else "a", encoding="utf-8") as lines:
            lines.writelines(f"{line}\n" for line in unwritten)
        old = False
        unwritten.clear()

    def write(exchange: Exchange) -> None:
        unwritten.append(redact(codec.encode(exchange)))
        if not old or exchange.reply or exchange.output or exchange.step:
            flush()

    if not old:
        flush()
    return recording(write, _Tasks().current)


def replay(path: str | os.PathLike[str]) -> Layer:
    """Answer the calls to models, tools, steps and approvals from a file that `record` wrote.

    A run that no longer does what was recorded raises `Diverged`. A file that is no recording
    raises `ValueError`.
    """
    tape = read_tape(path)
    builtins = {*BUILTIN, FINDER.name, EXPLORE.prompt, SUMMARY_PROMPT}
    return replaying(tape, Matcher(_redactor(), builtins), _stamp() in tape[:1], _Tasks().current)


def _stamp() -> Exchange:
    from importlib.metadata import version

    return Exchange("version", version("effectagent"))


def read_tape(path: str | os.PathLike[str]) -> list[Exchange]:
    data = Path(path).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        numbered = enumerate(re.split(r"\r\n?|\n", text), 1)
        (_, header), *lines = [(number, line) for number, line in numbered if line.strip()]
        version = int(json.loads(header)[_HEADER])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"{path} is not a recording: make one with --record") from None
    if version > FORMAT:
        raise ValueError(f"{path} has the newer recording format {version}: upgrade effectagent")
    tape: list[Exchange] = []
    for number, line in lines:
        try:
            tape.append(codec.decode(line.strip(), Exchange))
        except codec.Undecodable as error:
            raise ValueError(f"{path} is damaged at line {number}: {error}") from None
    return tape


def _redactor() -> Callable[[str], str]:
    """Hides the environment's secrets, should a tool or a prompt repeat one."""
    values = {value for name, value in os.environ.items() if _SECRET.search(name)}
    secrets = sorted((v for v in values if not _PLACEHOLDER.fullmatch(v)), key=len, reverse=True)
    forms = [re.escape(form) for v in secrets for form in (json.dumps(v)[1:-1], v)]
    pattern = re.compile("|".join(forms) or "(?!)")
    return lambda text: pattern.sub("[redacted]", text)


class _Tasks:
    """Names the user's asyncio tasks by their function, and by the order in which they were made.

    Under `asyncio.gather`, nothing else tells two sessions with the same prompt apart.
    """

    def __init__(self) -> None:
        self._known: dict[int, anyio.TaskInfo] = {}
        self._kept: set[object] = set()  # So that no later task gets the id of a known one.
        self._ranks: dict[str, dict[int, int]] = defaultdict(dict)

    def current(self) -> str | None:
        if not isinstance(asyncio_task(), asyncio.Task):
            return None
        task = anyio.get_current_task()
        while str(task.name).startswith("effectagent.") and task.parent_id:
            task = self._find(task.parent_id)
        return self._name(self._find(task.id))

    def _find(self, id: int) -> anyio.TaskInfo:
        if id not in self._known:
            self._kept |= asyncio.all_tasks()
            for task in sorted(anyio.get_running_tasks(), key=_number):
                self._known[task.id] = task
                if _number(task):  # Others are ranked as they first ask.
                    self._name(task)
        return self._known[id]

    def _name(self, task: anyio.TaskInfo) -> str:
        ranks = self._ranks[function := getattr(task.coro, "__qualname__", "")]
        return f"{function} {ranks.setdefault(task.id, len(ranks))}"


def _number(task: anyio.TaskInfo) -> int:
    """asyncio numbers the tasks that nobody has named."""
    return int(found[1]) if (found := re.fullmatch(r"Task-(\d+)", task.name or "")) else 0
