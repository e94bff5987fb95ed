"""The tools `glob` and `grep`. They show only files that the agent could read without asking."""

import math
import posixpath
import re
from collections import deque
from collections.abc import Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from effectagent import kernel, tool
from effectagent.backends.local.decoding import Decoder, is_unicode
from effectagent.coding.tools.files import CHUNK, MAX_TEXT, existing
from effectagent.coding.tools.paths import permitted, shown, touching
from effectagent.coding.tools.walk import MAX_FILES, Patterns, walk
from effectagent.domain import Access, ToolError
from effectagent.kernel import Do, Effect, TimedOut, attempt, blocking, effect, service, timeout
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

_Steps: TypeAlias = Generator[Effect[Any, ToolError] | None, Any, None]
_files = service(Files)
_searching = partial(tool, local=True, read_only=True, repeatable=True, family="read")


def _rebase(pattern: str, path: str) -> tuple[str, str]:
    """Move a start such as `/etc/` or `../` from the pattern to the path, where it is judged."""
    if not (pattern.startswith(("/", "~/")) or ".." in pattern.split("/")):
        return pattern, path
    folder = pattern[: re.split(r"[*?\[{]", pattern)[0].rfind("/") + 1]
    rest = pattern[len(folder) :] or "**"
    return f"./{rest}", folder if folder.startswith("~/") else posixpath.join(path, folder)


def _needs(name: str, pattern: str, path: str) -> Effect[list[Access], ToolError]:
    return touching(name, _rebase(pattern, path)[1])


@effect
def _find(
    name: str, pattern: str, path: str, context: ToolContext
) -> Do[tuple[list[Location], list[str]], ToolError]:
    """The files that the call may show, and notes on those that it leaves out."""
    pattern, path = _rebase(pattern or "**", path)
    wanted = Patterns.of_glob(pattern)
    if wanted is None:
        raise ToolError("The glob is too large. Make it simpler.")
    start = yield from existing(path, context)
    found = [start] if name == "grep" or wanted.test(False)(posixpath.basename(start.named)) else []
    if start.kind == "folder":
        found = yield from walk(start, wanted)
    allowed = permitted(name, start, context)
    files = yield from blocking(lambda: list(filter(allowed, found)))
    notes = []
    if hidden := len(found) - len(files):
        notes.append(f"[Files left out because reading them needs permission: {hidden}.]")
    if len(found) > MAX_FILES:
        notes.append(f"[Stopped after {MAX_FILES:,} files. Narrow the path or the glob.]")
    return files, notes


@_searching(needs=lambda pattern, path: _needs("glob", pattern, path))
def glob(context: ToolContext, pattern: str, path: str = ".") -> Do[str, ToolError | TimedOut]:
    """List files that match a pattern such as src/**/*.py."""
    try:
        files, notes = yield from timeout(_find("glob", pattern, path, context), _SECONDS)
    except TimedOut:
        advice = "Narrow the path, or make the glob simpler."
        raise ToolError(f"Stopped after {_SECONDS:g} s. {advice}") from None
    if len(files) > _MAX_RESULTS:
        notes.append(f"[{len(files) - _MAX_RESULTS:,} more files match. Narrow the pattern.]")
    return "\n".join([*([shown(at) for at in files[:_MAX_RESULTS]] or ["No files match."]), *notes])


@_searching(needs=lambda glob, path: _needs("grep", glob, path))
def grep(
    call: ToolContext,
    pattern: str,
    path: str = ".",
    glob: str = "",
    ignore_case: bool = False,
    context: Annotated[int, "lines around"] = 0,
) -> Do[ToolOutput, ToolError | TimedOut]:
    """Search files for a regex. Gives path:line:text."""
    if not 0 <= context <= _MAX_CONTEXT:
        raise ToolError(f"context must be from 0 to {_MAX_CONTEXT} lines.")
    search = _Search(_compile(pattern, ignore_case), context)
    try:
        notes = yield from timeout(_find("grep", glob, path, call).bind(search.run), _SECONDS)
    except TimedOut:
        slow = f"the search is too slow for {_SECONDS:g} s, or needs too much memory"
        advice = "Narrow the path or the glob, and avoid nested repeats such as (a+)+."
        return ToolOutput("\n".join([*search.found, f"[Stopped: {slow}. {advice}]"]), is_error=True)
    return ToolOutput("\n".join([*(search.found or ["No matches."]), *notes]))


def _compile(pattern: str, ignore_case: bool) -> "Pattern[str]":
    import regex  # Unlike `re`, it can be given a timeout, and lets other threads run.

    # A pattern that calls itself can take all memory well within the time limit.
    if _RECURSION.search("".join(re.sub(r"\\.", "_", pattern).split())):
        raise ToolError("A regex may not call itself or its groups, as (?R) does.")
    # Compiling writes `a{3}` as `aaa`, whatever the count.
    repeats = re.findall(r"(\)?)\{(\d+)[\d,]*\}", "".join(pattern.split()))
    try:
        size = len(pattern) + sum(int(count) for group, count in repeats if not group)
        if size * math.prod(int(count) or 1 for group, count in repeats if group) > _MAX_UNROLLED:
            raise ToolError("The regex's counted repeats are too large. Use + or *.")
        return regex.compile(pattern, regex.MULTILINE | (regex.IGNORECASE if ignore_case else 0))
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        problem = f"Invalid regex: {error}. Put \\ before a character to match it literally."
        raise ToolError(problem) from None


class _Full(Exception):
    """There are as many matches as a result may hold."""


class _Search:
    def __init__(self, pattern: "Pattern[str]", around: int) -> None:
        import regex

        # Its timeout runs across the iterations, and so bounds the time for all lines together.
        self._lines = partial(regex.finditer, r"(?!\Z)(.*)\n?", timeout=_SECONDS)
        self._find = partial(pattern.search, timeout=_SECONDS, concurrent=True)
        # One search of a whole piece rules most files out, unless it could see past a line's end.
        self._by_line = bool(re.search(r"\\[AZzG]|\(\?(<?!|>|[a-z]*-)|[*+?}]\+", pattern.pattern))
        self.found: list[str] = []
        self.guessed: dict[str, str] = {}  # A wrong guess can hide a match, so all are named.
        self.unread = self.matches = self._size = 0
        self.around, self.is_over = around, False

    @effect
    def run(self, listed: tuple[list[Location], list[str]]) -> Do[list[str], TimedOut]:
        """Fill `found` from these files, and add to their notes what it left out."""
        steps, notes, answer = self._steps(listed[0]), listed[1], None
        try:
            while (reading := (yield from blocking(partial(steps.send, answer)))) is not None:
                answer = (yield from attempt(reading)).value_or(None)
        except _Full:
            notes.append(f"[Stopped after {self.matches:,} matches. Narrow the search.]")
        except (TimeoutError, MemoryError):
            yield from kernel.fail(TimedOut(_SECONDS))
        finally:
            self.is_over = True  # After a cancellation, this stops the abandoned thread.
        if self.unread:
            notes.append(f"[Files that could not be read: {self.unread}.]")
        if guessed := ", ".join(f"{name} as {page}" for name, page in self.guessed.items()):
            notes.append(f"[Not Unicode, so read by a guess: {_excerpt(guessed, 0)}.]")
        return notes

    def _steps(self, files: Sequence[Location]) -> _Steps:
        """It runs in a thread, so it yields each read for the caller to make, and then None."""
        for index in range(0, len(files), _BATCH):
            batch = files[index : index + _BATCH]
            heads = yield _files.peek([at.path for at in batch], _SMALL)
            for at, data in zip(batch, heads, strict=True):
                if data and len(data) >= min(_SMALL, CHUNK):
                    [data] = yield _files.peek([at.path], CHUNK)
                if not self.is_over:
                    yield from self._file(at, data)
        yield None

    def _file(self, at: Location, data: bytes | None) -> _Steps:
        name, decoder, first, rest = shown(at), Decoder(), 1, ""
        before: deque[str] = deque(maxlen=self.around)  # Lines to show if a match comes next.
        until, position = 0, 0  # `until` is the last line to show after the latest match.
        while data is not None:
            if (text := decoder.feed(data, last := len(data) < CHUNK)) is None:
                return
            if not is_unicode(decoder.encoding):
                self.guessed[name] = decoder.encoding
            text = rest + text
            cut = text.rfind("\n") + 1
            cut = len(text) if last or (not cut and len(text) > _MAX_LINE) else cut
            text, rest = text[:cut], text[cut:]
            # A piece with no match may still hold the context of one in the piece beside it.
            beside = self.around and not (last and first == 1)
            lines = self._lines(text) if text and (beside or self._may_match(text)) else ()
            for number, line in enumerate(lines, first):
                if match := self._find(line[1]):
                    while before:
                        self._add(before.popleft())
                    self._add(f"{name}:{number}:{_excerpt(line[1], match.start())}")
                    until, self.matches = number + self.around, self.matches + 1
                elif self.around:
                    keep = self._add if number <= until else before.append
                    keep(f"{name}-{number}-{_excerpt(line[1], 0)}")
            if last:
                return
            first, position = first + text.count("\n"), position + CHUNK
            data = yield _files.read(at.path, position, CHUNK)
        self.unread += 1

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


def _excerpt(line: str, at: int) -> str:
    if len(line) <= _WIDTH:
        return line
    start = max(0, at - _WIDTH // 5)
    before = f"[from column {start + 1}] " if start else ""
    return before + line[start : start + _WIDTH] + " [...]" * (start + _WIDTH < len(line))
