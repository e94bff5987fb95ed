"""The tools `glob` and `grep`. They show only files that the agent could read without asking."""

from __future__ import annotations

import functools
import itertools
import math
import posixpath
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from effectagent.domain import Access, ToolError
from effectagent.kernel import Do, Effect, blocking, catch, fail, service
from effectagent.services import ToolContext
from effectagent.services.system import Files, Location
from effectagent.tools.files import CHUNK, MAX_TEXT, existing
from effectagent.tools.function import tool
from effectagent.tools.paths import needs, permitted, shown
from effectagent.tools.patterns import Glob
from effectagent.tools.text import Decoder
from effectagent.tools.walk import MAX_FILES, walk

if TYPE_CHECKING:
    from regex import Pattern

_MAX_RESULTS = 10_000
_BATCH = 32  # Files read and searched at once.
_WIDTH = 500  # Characters shown of a matching line.
_MAX_LINE = 16 << 20  # A longer line is searched in parts.
_MAX_UNROLLED = 1_000_000
_SECONDS = 5.0  # For searching one piece of a file.

_files = service(Files)


def _rebase(pattern: str, path: str) -> tuple[str, str]:
    """Move a start such as `/etc/` or `../` from the pattern to the path, where it is judged."""
    if not (pattern.startswith(("/", "~/")) or ".." in pattern.split("/")):
        return pattern, path
    folder = pattern[: re.split(r"[*?\[{]", pattern)[0].rfind("/") + 1]
    rest = pattern[len(folder) :] or "**"
    return f"./{rest}", folder if folder.startswith("~/") else posixpath.join(path, folder)


def _glob_needs(pattern: str, path: str) -> Effect[list[Access], ToolError]:
    return needs("glob")(_rebase(pattern, path)[1])


def _grep_needs(glob: str, path: str) -> Effect[list[Access], ToolError]:
    return needs("grep")(_rebase(glob, path)[1])


def _find(
    name: str, pattern: str, path: str, context: ToolContext
) -> Do[tuple[list[Location], list[str]], ToolError]:
    """The files that the call may show, and notes on those that it leaves out."""
    pattern, path = _rebase(pattern or "**", path)
    wanted = Glob.parse(pattern)
    if wanted is None:
        return (yield from fail(ToolError("The glob has too many alternatives. Make it simpler.")))
    start = yield from existing(path)
    if start.kind == "folder":
        found = yield from walk(start, wanted)
    else:
        found = [start] if name == "grep" or wanted.matches(posixpath.basename(start.named)) else []
    allowed = permitted(name, start, context)
    files = yield from blocking(lambda: list(filter(allowed, found)))
    notes = []
    if hidden := len(found) - len(files):
        notes.append(f"[Files left out because reading them needs permission: {hidden}.]")
    if len(found) > MAX_FILES:
        notes.append(f"[Stopped after {MAX_FILES:,} files. Narrow the path or the glob.]")
    return files, notes


@tool(repeatable=True, needs=_glob_needs)
def glob(context: ToolContext, pattern: str, path: str = ".") -> Do[str, ToolError]:
    """List files that match a pattern such as src/**/*.py."""
    files, notes = yield from _find("glob", pattern, path, context)
    if len(files) > _MAX_RESULTS:
        notes.append(f"[{len(files) - _MAX_RESULTS:,} more files match. Narrow the pattern.]")
    return "\n".join([*([shown(at) for at in files[:_MAX_RESULTS]] or ["No files match."]), *notes])


@tool(repeatable=True, needs=_grep_needs)
def grep(context: ToolContext, pattern: str, path: str = ".", glob: str = "") -> Do[str, ToolError]:
    """Search files for a regex. Gives path:line:text."""
    search = _Search((yield from _compile(pattern)))
    files, notes = yield from _find("grep", glob, path, context)
    try:
        for index in range(0, len(files), _BATCH):
            yield from _search(search, files[index : index + _BATCH])
    except _Full:
        notes.append(f"[Stopped after {len(search.found):,} matches. Narrow the search.]")
    except TimeoutError:
        yield from fail(ToolError("The regex is too slow. Avoid nested repeats such as (a+)+."))
    if search.unread:
        notes.append(f"[Files that could not be read: {search.unread}.]")
    return "\n".join([*(search.found or ["No matches."]), *notes])


def _compile(pattern: str) -> Do[Pattern[str], ToolError]:
    import regex  # Unlike `re`, it can be given a timeout, and lets other threads run.

    try:
        if _unrolled(pattern) > _MAX_UNROLLED:
            yield from fail(ToolError("The regex's counted repeats are too large. Use + or *."))
        return regex.compile(pattern, regex.MULTILINE)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        problem = f"Invalid regex: {error}. Put \\ before a character to match it literally."
    return (yield from fail(ToolError(problem)))


def _unrolled(pattern: str) -> int:
    """A bound on its size once compiled: `regex` writes `a{3}` as `aaa`, whatever the count."""
    repeats = re.findall(r"(\)?)\{(\d+)[\d,]*\}", "".join(pattern.split()))
    singles = sum(int(count) for group, count in repeats if not group)
    return (len(pattern) + singles) * math.prod(int(n) or 1 for group, n in repeats if group)


class _Full(Exception):
    """There are as many matches as a result may hold."""


class _Scan:
    """How far the search of one file has come."""

    def __init__(self, at: Location) -> None:
        self.name, self.decoder = shown(at), Decoder()
        self.line, self.rest = 1, ""


class _Search:
    def __init__(self, pattern: Pattern[str]) -> None:
        import regex

        # Its timeout runs across the iterations, and so bounds the time for all lines together.
        self._lines = functools.partial(regex.finditer, r"(?!\Z)(.*)\n?", timeout=_SECONDS)
        self._find = functools.partial(pattern.search, timeout=_SECONDS, concurrent=True)
        # One search of a whole piece rules most files out, unless it could see past a line's end.
        self._by_line = bool(re.search(r"\\[AZzG]|\(\?(<?!|>|[a-z]*-)|[*+?}]\+", pattern.pattern))
        self.found: list[str] = []
        self.unread = self._size = 0

    def feed(self, scan: _Scan, data: bytes) -> bool:
        """Search the next piece of a file. Gives whether there is more of it to search."""
        last = len(data) < CHUNK
        text = scan.decoder.feed(data, last)
        if text is None:
            return False
        text = scan.rest + text
        cut = len(text) if last else text.rfind("\n") + 1
        if not cut and len(text) > _MAX_LINE:
            cut = len(text)
        text, scan.rest = text[:cut], text[cut:]
        if text and self._may_match(text):
            for number, line in enumerate(self._lines(text), scan.line):
                if match := self._find(line[1]):
                    self._add(f"{scan.name}:{number}:{_excerpt(line[1], match.start())}")
        scan.line += text.count("\n")
        return not last

    def _may_match(self, text: str) -> bool:
        if not self._by_line:
            try:
                return self._find(text, timeout=0.05 + len(text) / 2e6) is not None
            except TimeoutError:  # Such as `[^x]*y`, which is quick only within a line.
                self._by_line = True
        return True

    def _add(self, line: str) -> None:
        if len(self.found) >= _MAX_RESULTS or self._size > MAX_TEXT:
            raise _Full
        self.found.append(line)
        self._size += len(line)

    def small(self, heads: list[tuple[Location, bytes | None]]) -> tuple[Location, _Scan] | None:
        """Search files off the front of the list, until one needs more than its first piece."""
        while heads:
            at, data = heads.pop(0)
            if data is None:
                self.unread += 1
            elif self.feed(scan := _Scan(at), data):
                return at, scan
        return None


def _search(search: _Search, files: Sequence[Location]) -> Do[None]:
    contents = yield from _files.peek([at.path for at in files], CHUNK)
    heads = list(zip(files, contents, strict=True))
    try:
        while large := (yield from blocking(lambda: search.small(heads))):
            yield from _search_rest(search, *large)
    finally:
        heads.clear()  # After a cancellation, this stops the abandoned thread.


def _search_rest(search: _Search, at: Location, scan: _Scan) -> Do[None]:
    for position in itertools.count(CHUNK, CHUNK):
        data = yield from catch(ToolError)(_files.read(at.path, position, CHUNK))
        if isinstance(data, ToolError):
            search.unread += 1
            return
        if not (yield from blocking(functools.partial(search.feed, scan, data))):
            return


def _excerpt(line: str, at: int) -> str:
    if len(line) <= _WIDTH:
        return line
    start = max(0, at - _WIDTH // 5)
    before = f"[from column {start + 1}] " if start else ""
    return before + line[start : start + _WIDTH] + " [...]" * (start + _WIDTH < len(line))
