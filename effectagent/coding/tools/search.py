"""The tools `glob` and `grep`. They show only files that the agent could read without asking."""

from __future__ import annotations

import functools
import itertools
import math
import posixpath
import re
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from effectagent.backends.local.decoding import is_unicode
from effectagent.coding.tools.files import CHUNK, MAX_TEXT, existing
from effectagent.coding.tools.paths import needs, permitted, shown
from effectagent.coding.tools.patterns import Glob
from effectagent.coding.tools.text import Decoder
from effectagent.coding.tools.walk import MAX_FILES, walk
from effectagent.domain import Access, ToolError
from effectagent.features.function_tools.function import tool
from effectagent.kernel import Do, Effect, TimedOut, blocking, catch, effect, fail, service, timeout
from effectagent.services import Files, Location, ToolContext, ToolOutput

if TYPE_CHECKING:
    from regex import Pattern

_MAX_RESULTS = 10_000
_BATCH = 512  # Files read and searched at once.
_SMALL = 1 << 16  # Bytes. A larger file is searched by itself.
_WIDTH = 500  # Characters shown of a matching line.
_MAX_LINE = 16 << 20  # A longer line is searched in parts.
_MAX_UNROLLED = 1_000_000
_SECONDS = 10.0  # For a whole call.
_MAX_CONTEXT = 100
_RECURSION = re.compile(r"\(\?(R|[-+]?\d|&|P[>&])")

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


@effect
def _find(
    name: str, pattern: str, path: str, context: ToolContext
) -> Do[tuple[list[Location], list[str]], ToolError]:
    """The files that the call may show, and notes on those that it leaves out."""
    pattern, path = _rebase(pattern or "**", path)
    wanted = Glob.parse(pattern)
    if wanted is None:
        return (yield from fail(ToolError("The glob is too large. Make it simpler.")))
    start = yield from existing(path, context)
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


@tool(local=True, read_only=True, repeatable=True, family="read", needs=_glob_needs)
def glob(context: ToolContext, pattern: str, path: str = ".") -> Do[str, ToolError]:
    """List files that match a pattern such as src/**/*.py."""
    found = yield from catch(TimedOut)(timeout(_find("glob", pattern, path, context), _SECONDS))
    if isinstance(found, TimedOut):
        problem = f"Stopped after {_SECONDS:g} s. Narrow the path, or make the glob simpler."
        return (yield from fail(ToolError(problem)))
    files, notes = found
    if len(files) > _MAX_RESULTS:
        notes.append(f"[{len(files) - _MAX_RESULTS:,} more files match. Narrow the pattern.]")
    return "\n".join([*([shown(at) for at in files[:_MAX_RESULTS]] or ["No files match."]), *notes])


@tool(local=True, read_only=True, repeatable=True, family="read", needs=_grep_needs)
def grep(
    call: ToolContext,
    pattern: str,
    path: str = ".",
    glob: str = "",
    ignore_case: bool = False,
    context: Annotated[int, "lines around"] = 0,
) -> Do[ToolOutput, ToolError]:
    """Search files for a regex. Gives path:line:text."""
    if not 0 <= context <= _MAX_CONTEXT:
        yield from fail(ToolError(f"context must be from 0 to {_MAX_CONTEXT} lines."))
    search = _Search((yield from _compile(pattern, ignore_case)), context)
    notes = yield from catch(TimedOut)(timeout(_grep(search, glob, path, call), _SECONDS))
    if isinstance(notes, TimedOut):
        note = (
            f"[Stopped: the search is too slow for {_SECONDS:g} s, or needs too much memory. "
            "Narrow the path or the glob, and avoid nested repeats such as (a+)+.]"
        )
        return ToolOutput("\n".join([*search.found, note]), is_error=True)
    if search.unread:
        notes.append(f"[Files that could not be read: {search.unread}.]")
    if guessed := ", ".join(f"{name} as {page}" for name, page in search.guessed.items()):
        notes.append(f"[Not Unicode, so read by a guess: {_excerpt(guessed, 0)}.]")
    return ToolOutput("\n".join([*(search.found or ["No matches."]), *notes]))


@effect
def _grep(
    search: _Search, glob: str, path: str, context: ToolContext
) -> Do[list[str], ToolError | TimedOut]:
    """Fills `search`, and gives notes on what it left out."""
    files, notes = yield from _find("grep", glob, path, context)
    try:
        for index in range(0, len(files), _BATCH):
            yield from _search(search, files[index : index + _BATCH])
    except _Full:
        notes.append(f"[Stopped after {search.matches:,} matches. Narrow the search.]")
    except (TimeoutError, MemoryError):
        yield from fail(TimedOut(_SECONDS))
    return notes


def _compile(pattern: str, ignore_case: bool) -> Do[Pattern[str], ToolError]:
    import regex  # Unlike `re`, it can be given a timeout, and lets other threads run.

    # A pattern that calls itself can take all memory well within the time limit.
    if _RECURSION.search("".join(re.sub(r"\\.", "_", pattern).split())):
        yield from fail(ToolError("A regex may not call itself or its groups, as (?R) does."))
    try:
        if _unrolled(pattern) > _MAX_UNROLLED:
            yield from fail(ToolError("The regex's counted repeats are too large. Use + or *."))
        return regex.compile(pattern, regex.MULTILINE | (regex.IGNORECASE if ignore_case else 0))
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

    def __init__(self, at: Location, around: int) -> None:
        self.name, self.decoder = shown(at), Decoder()
        self.line, self.rest = 1, ""
        self.before: deque[str] = deque(maxlen=around)  # Lines to show if a match comes next.
        self.until = 0  # The last line to show after the latest match.


class _Search:
    def __init__(self, pattern: Pattern[str], around: int) -> None:
        import regex

        # Its timeout runs across the iterations, and so bounds the time for all lines together.
        self._lines = functools.partial(regex.finditer, r"(?!\Z)(.*)\n?", timeout=_SECONDS)
        self._find = functools.partial(pattern.search, timeout=_SECONDS, concurrent=True)
        # One search of a whole piece rules most files out, unless it could see past a line's end.
        self._by_line = bool(re.search(r"\\[AZzG]|\(\?(<?!|>|[a-z]*-)|[*+?}]\+", pattern.pattern))
        self.found: list[str] = []
        self.guessed: dict[str, str] = {}  # A wrong guess can hide a match, so all are named.
        self.unread = self.matches = self._size = 0
        self.around = around

    def feed(self, scan: _Scan, data: bytes) -> bool:
        """Search the next piece of a file. Gives whether there is more of it to search."""
        last = len(data) < CHUNK
        text = scan.decoder.feed(data, last)
        if text is None:
            return False
        if not is_unicode(scan.decoder.encoding):
            self.guessed[scan.name] = scan.decoder.encoding
        text = scan.rest + text
        cut = len(text) if last else text.rfind("\n") + 1
        if not cut and len(text) > _MAX_LINE:
            cut = len(text)
        text, scan.rest = text[:cut], text[cut:]
        # A piece with no match may still hold the context of one in the piece beside it.
        beside = self.around and not (last and scan.line == 1)
        if text and (beside or self._may_match(text)):
            for number, line in enumerate(self._lines(text), scan.line):
                self._look(scan, number, line[1])
        scan.line += 0 if last else text.count("\n")
        return not last

    def _look(self, scan: _Scan, number: int, line: str) -> None:
        if match := self._find(line):
            while scan.before:
                self._add(scan.before.popleft())
            self._add(f"{scan.name}:{number}:{_excerpt(line, match.start())}")
            scan.until, self.matches = number + self.around, self.matches + 1
        elif self.around:
            keep = self._add if number <= scan.until else scan.before.append
            keep(f"{scan.name}-{number}-{_excerpt(line, 0)}")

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

    def small(self, heads: deque[tuple[Location, bytes | None]]) -> Location | None:
        """Search files off the front of the list, until one is not there whole."""
        while heads:
            at, data = heads.popleft()
            if data is None:
                self.unread += 1
            elif len(data) >= min(_SMALL, CHUNK):
                return at
            else:
                self.feed(_Scan(at, self.around), data)
        return None


def _search(search: _Search, files: Sequence[Location]) -> Do[None]:
    contents = yield from _files.peek([at.path for at in files], _SMALL)
    heads = deque(zip(files, contents, strict=True))
    try:
        while large := (yield from blocking(lambda: search.small(heads))):
            yield from _search_large(search, _Scan(large, search.around), large.path)
    finally:
        heads.clear()  # After a cancellation, this stops the abandoned thread.


def _search_large(search: _Search, scan: _Scan, path: str) -> Do[None]:
    data: bytes | ToolError | None = (yield from _files.peek([path], CHUNK))[0]
    for position in itertools.count(CHUNK, CHUNK):
        if not isinstance(data, bytes):
            search.unread += 1
            return
        if not (yield from blocking(functools.partial(search.feed, scan, data))):
            return
        data = yield from catch(ToolError)(_files.read(path, position, CHUNK))


def _excerpt(line: str, at: int) -> str:
    if len(line) <= _WIDTH:
        return line
    start = max(0, at - _WIDTH // 5)
    before = f"[from column {start + 1}] " if start else ""
    return before + line[start : start + _WIDTH] + " [...]" * (start + _WIDTH < len(line))
