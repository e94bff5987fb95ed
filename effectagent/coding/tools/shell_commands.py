"""Every command that a line of bash would run, with those that it hands to `env`, `sh -c`..."""

import posixpath
import re
from collections.abc import Iterable
from itertools import dropwhile, pairwise, takewhile

from attrs import evolve, frozen

from effectagent.coding.tools.shell_syntax import ASSIGNMENT, Redirect, Scanner, Unparsed, Word

_MAX_DEPTH = 12
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
# Programs that run their arguments: the options that take a value, and how many operands to skip.
_WRAPPERS = {
    **dict.fromkeys(("builtin", "busybox", "command", "nohup", "setsid"), ("", 0)),
    **dict.fromkeys(("chroot", "taskset"), ("", 1)),
    "caffeinate": ("-t -w", 0),
    "chrt": ("-T -P -D", 1),
    "doas": ("-u -C", 0),
    "env": ("-u -C -a --unset --chdir --argv0", 0),
    "exec": ("-a", 0),
    "flock": ("-w -E --timeout --conflict-exit-code", 1),
    "ionice": ("-c -n --class --classdata", 0),
    "nice": ("-n --adjustment", 0),
    "prlimit": ("-o --output", 0),
    "stdbuf": ("-i -o -e --input --output --error", 0),
    "strace": ("-a -b -e -E -I -o -O -p -P -s -S -u -X --output", 0),
    "sudo": ("-u -g -C -D -h -p -R -T -U -r -t --user --group --chdir --prompt", 0),
    "time": ("-f -o --format --output", 0),
    "timeout": ("-s -k --signal --kill-after", 1),
    "unshare": ("-R -w -S -G --root --wd --setuid --setgid", 0),
    "xargs": ("-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs", 0),
}
# Wrappers that only change how their command runs, so that allowing the command is enough.
_HARMLESS = re.compile(r"(builtin|command|nice|nohup|stdbuf|timeout) |(time|xargs) [^-]")
# The actions of `find` that do more than list.
DESTRUCTIVE = re.compile(r"-(delete|rm|exec(dir)?|ok(dir)?|fprint[0f]?|fls|files0-from)\b")
# Options with which a program runs, or later stands for, code that we do not follow.
_OPAQUE = {
    "alias": r".*=",
    "compgen": r"-\w*[CFW]",
    "enable": r"-\w*f",
    "hash": r"-\w*p",
    **dict.fromkeys(("mapfile", "readarray"), r"-\w*C"),
    **dict.fromkeys(("runuser", "script", "su"), r"-\w*c|--c"),
}
# Bash runs a substitution that it finds in a subscript or a prompt, even one that was quoted.
_LATENT = re.compile(r"\w\[[^]\[]*(\$\(|`)|@P\}|^(PS4|BASH_ENV)\+?=")
_STREAM = re.compile(r"<\(|/dev/|/proc/|[$`][^/]*$")  # A script that is no file on the disk.
_REPLACED = re.compile(r"(?<!\S)(?:-[0rtpx]*I ?|-[0rtpx]*i|--rep\w*=?)(\S*)")
_MORE = Word("", "", known=False)  # The arguments that `xargs` adds.


@frozen
class Command:
    text: str  # As written, with one space between words.
    plain: tuple[str, ...]  # With no quotes, no assignments and no folder before the program.
    hidden: bool = False  # What it runs is known only when it does.
    sure: str | None = None  # The start of `plain`, if the rest is known only when it runs.
    wraps: bool = False  # It does nothing but run the command that follows it.
    fed: bool = False  # `xargs` or `find` gives it more arguments.


class Line:
    def __init__(self, text: str) -> None:
        self.parts: list[Command | Redirect] = []
        self.parsed = True  # If not, `parts` may lack some.
        self._scripts: set[str] = set()  # Nested `eval "$(...)"` leads to each of them many times.
        self._script(text, 0)

    def _script(self, text: str, depth: int) -> None:
        self._scripts.add(text)
        parts: list[list[Word] | Redirect] = []
        try:
            Scanner(text, parts).commands()
        except Unparsed:
            self.parsed = False
        for part in parts:
            self.parts.append(part) if isinstance(part, Redirect) else self._command(part, depth)

    def _command(self, written: list[Word], depth: int) -> None:
        if depth > _MAX_DEPTH:
            self.parsed = False
            return
        text = " ".join(word.raw for word in written if word is not _MORE)
        latent = any(_LATENT.search(word.value) for word in written)
        words = list(dropwhile(lambda word: ASSIGNMENT.match(word.raw), written))
        if not words:
            self.parts.append(Command(text, (), latent))
            return
        name, rest = posixpath.basename(words[0].value), words[1:]
        code, wrapped = _code(name, rest), _wrapped(name, rest)
        own = rest[: len(rest) - sum(map(len, wrapped))]
        # An expansion among a wrapper's own arguments could hold the command.
        needed = [words[0], *(code or ()), *own * (name in _WRAPPERS)]
        hidden = latent or code is None or not all(word.known for word in needed)
        plain = (name, *(word.value for word in rest if word is not _MORE))
        known = len(list(takewhile(lambda word: word.known, rest)))
        sure = " ".join(plain[: known + 1]) if known < len(rest) else None
        assigns = any(ASSIGNMENT.match(word.value) for word in own)
        wraps = any(wrapped) and not (hidden or assigns) and bool(_HARMLESS.match(text))
        self.parts.append(Command(text, plain, hidden, sure, wraps, _MORE in rest))
        if code and (script := " ".join(word.value for word in code)) not in self._scripts:
            self._script(script, depth + 1)
        for inner in filter(None, wrapped):
            if name == "xargs":  # Its input goes at the end, or wherever `-I` puts it.
                mark = _REPLACED.search(" ".join(word.value for word in own))
                inner = _filled(inner, mark[1] or "{}") if mark else [*inner, _MORE]
            self._command(inner, depth + 1)


def _code(name: str, words: list[Word]) -> list[Word] | None:
    """The arguments that the program reads as shell code. None if its code is out of sight."""
    if name in ("eval", "watch"):
        return _operands(words, "-n --interval")[1]
    if name == "trap":
        return _operands(words, "")[1][:-1][:1]
    if name in _OPAQUE and any(re.match(_OPAQUE[name], word.value) for word in words):
        return None
    if name in ("source", ".") and any(_STREAM.match(word.value) for word in words[:2]):
        return None
    if name == "flock":
        return [code for flag, code in pairwise(words) if flag.value in ("-c", "--command")][:1]
    if name in _SHELLS:
        options, operands = _operands(words, "-o -O +o +O --rcfile --init-file")
        if "-c" in options:
            return operands[:1] or None
        from_file = operands and "-s" not in options and not _STREAM.match(operands[0].value)
        return [] if from_file or "--version" in options else None
    if name == "env":
        options = _operands(words, _WRAPPERS[name][0])[0]
        return None if any(option.startswith(("-S", "--s")) for option in options) else []
    return []


def _wrapped(name: str, words: list[Word]) -> list[list[Word]]:
    """The commands among the arguments."""
    if name == "find":
        commands, rest = [], iter(words)
        for word in rest:
            if word.value in ("-exec", "-execdir", "-ok", "-okdir"):
                command = takewhile(lambda word: word.value not in (";", "+"), rest)
                commands.append(_filled(command, "{}"))
        return commands
    if name not in _WRAPPERS:
        return []
    valued, skipped = _WRAPPERS[name]
    options, operands = _operands(words, valued)
    if name == "command" and options & {"-v", "-V"}:
        return []
    return [list(dropwhile(lambda word: ASSIGNMENT.match(word.value), operands[skipped:]))]


def _filled(words: Iterable[Word], mark: str) -> list[Word]:
    """The words, of which those that hold `mark` are known only when they run."""
    filled = [evolve(word, known=False) if mark in word.value else word for word in words]
    return filled + [_MORE] * any(mark in word.value for word in filled)


def _operands(words: list[Word], valued: str) -> tuple[set[str], list[Word]]:
    """The options at the start, and the words after them."""
    options, at, takes_value = set(), 0, valued.split()
    while at < len(words) and re.match(r"-|\+[A-Za-z]", word := words[at].value):
        at += 1
        if word == "--":
            break
        if word.startswith("--"):
            options.add(word.partition("=")[0])
            at += any(option.startswith(word) for option in takes_value)  # It may be cut short.
            continue
        for end, letter in enumerate(word[1:], 2):
            options.add(word[0] + letter)
            if word[0] + letter in takes_value:
                at += end == len(word)
                break
    return options, words[at:]
