"""Every command that a line of bash would run, with those that it hands to `env`, `sh -c`..."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from itertools import dropwhile, takewhile

from attrs import Factory, define, frozen

from effectagent.tools.shell_syntax import ASSIGNMENT, Part, Redirect, Unparsed, Word, scan

_MAX_DEPTH = 12
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
# Programs that run their arguments: the options that take a value, and how many operands to skip.
_WRAPPERS = {
    "builtin": ("", 0),
    "busybox": ("", 0),
    "command": ("", 0),
    "doas": ("-u -C", 0),
    "env": ("-u -C -a --unset --chdir --argv0", 0),
    "exec": ("-a", 0),
    "flock": ("-w -E --timeout --conflict-exit-code", 1),
    "ionice": ("-c -n --class --classdata", 0),
    "nice": ("-n --adjustment", 0),
    "nohup": ("", 0),
    "setsid": ("", 0),
    "stdbuf": ("-i -o -e --input --output --error", 0),
    "sudo": ("-u -g -C -D -h -p -R -T -U -r -t --user --group --chdir --prompt", 0),
    "time": ("-f -o --format --output", 0),
    "timeout": ("-s -k --signal --kill-after", 1),
    "xargs": ("-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs", 0),
}


@frozen
class Command:
    text: str  # As written, with one space between words.
    plain: tuple[str, ...]  # With no quotes, no assignments and no folder before the program.
    hidden: bool = False  # What it runs is known only when it does.


@define
class Line:
    parts: list[Command | Redirect] = Factory(list)
    parsed: bool = True  # If not, `parts` may lack some.
    scripts: set[str] = Factory(set)  # Nested `eval "$(...)"` leads to each of them many times.


def analyse(text: str) -> Line:
    line = Line()
    _script(text, line, 0)
    return line


def _script(text: str, line: Line, depth: int) -> None:
    if text in line.scripts:
        return
    line.scripts.add(text)
    parts: list[Part] = []
    try:
        scan(text, parts)
    except Unparsed:
        line.parsed = False
    for part in parts:
        if isinstance(part, Redirect):
            line.parts.append(part)
        else:
            _command(part, line, depth)


def _command(written: Sequence[Word], line: Line, depth: int) -> None:
    if depth > _MAX_DEPTH:
        line.parsed = False
        return
    text = " ".join(word.raw for word in written)
    words = list(dropwhile(lambda word: ASSIGNMENT.match(word.raw), written))
    if not words:
        line.parts.append(Command(text, ()))
        return
    name, rest = posixpath.basename(words[0].value), words[1:]
    code = _code(name, rest)
    hidden = not words[0].known or code is None or not all(word.known for word in code)
    line.parts.append(Command(text, (name, *(word.value for word in rest)), hidden))
    if code:
        _script(" ".join(word.value for word in code), line, depth + 1)
    for inner in filter(None, _wrapped(name, rest)):
        _command(inner, line, depth + 1)


def _code(name: str, words: list[Word]) -> list[Word] | None:
    """The arguments that the program reads as shell code. None if its code is out of sight."""
    if name in ("eval", "watch"):
        return _operands(words, "-n --interval")[1]
    if name == "trap":
        return _operands(words, "")[1][:-1][:1]
    if name in _SHELLS:
        options, operands = _operands(words, "-o -O +o +O --rcfile --init-file")
        if "-c" in options:
            return operands[:1] or None
        return [] if "--version" in options or (operands and "-s" not in options) else None
    if name == "env" and {"-S", "--split-string"} & _operands(words, _WRAPPERS[name][0])[0]:
        return None
    return []


def _wrapped(name: str, words: list[Word]) -> list[list[Word]]:
    """The commands among the arguments."""
    if name == "find":
        commands, rest = [], iter(words)
        for word in rest:
            if word.value in ("-exec", "-execdir", "-ok", "-okdir"):
                commands.append(list(takewhile(lambda word: word.value not in (";", "+"), rest)))
        return commands
    if name not in _WRAPPERS:
        return []
    valued, skipped = _WRAPPERS[name]
    options, operands = _operands(words, valued)
    if name == "command" and options & {"-v", "-V"}:
        return []
    return [list(dropwhile(lambda word: ASSIGNMENT.match(word.value), operands[skipped:]))]


def _operands(words: list[Word], valued: str) -> tuple[set[str], list[Word]]:
    """The options at the start, and the words after them."""
    options, at, takes_value = set(), 0, valued.split()
    while at < len(words) and re.match(r"-|\+[A-Za-z]", word := words[at].value):
        at += 1
        if word == "--":
            break
        if word.startswith("--"):
            options.add(word.partition("=")[0])
            at += word in takes_value
            continue
        for end, letter in enumerate(word[1:], 2):
            options.add(word[0] + letter)
            if word[0] + letter in takes_value:
                at += end == len(word)
                break
    return options, words[at:]
