"""Every command that a line of bash would run, with those that it hands to `env`, `sh -c`..."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile, pairwise, takewhile

from attrs import Factory, define, evolve, frozen

from effectagent.coding.tools.shell_syntax import ASSIGNMENT, Part, Redirect, Unparsed, Word, scan

_MAX_DEPTH = 12
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
# Programs that run their arguments: the options that take a value, and how many operands to skip.
_WRAPPERS = {
    "builtin": ("", 0),
    "busybox": ("", 0),
    "caffeinate": ("-t -w", 0),
    "chroot": ("", 1),
    "chrt": ("-T -P -D", 1),
    "command": ("", 0),
    "doas": ("-u -C", 0),
    "env": ("-u -C -a --unset --chdir --argv0", 0),
    "exec": ("-a", 0),
    "flock": ("-w -E --timeout --conflict-exit-code", 1),
    "ionice": ("-c -n --class --classdata", 0),
    "nice": ("-n --adjustment", 0),
    "nohup": ("", 0),
    "prlimit": ("-o --output", 0),
    "setsid": ("", 0),
    "stdbuf": ("-i -o -e --input --output --error", 0),
    "strace": ("-a -b -e -E -I -o -O -p -P -s -S -u -X --output", 0),
    "sudo": ("-u -g -C -D -h -p -R -T -U -r -t --user --group --chdir --prompt", 0),
    "taskset": ("", 1),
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
_SCRIPTED = ("awk", "egrep", "fgrep", "grep", "jq", "rg", "sed", "yq")  # The first operand is none.
_SEARCH = re.compile(r"rg |[ef]?grep (.* )?(-\w*[rR]|--(dereference-)?rec)", re.DOTALL)
_VALUED = re.compile(r"-[egtT]|--(glob|type|include|exclude(-dir)?)")  # Options of a search.
_COPIERS = ("cp", "install", "ln", "rsync", "scp")
_WRITERS = ("chmod", "mv", "rm", "shred", "tee", "touch", "truncate", "unlink")
_READERS = (
    *_SCRIPTED,
    *_COPIERS,
    *("base64", "bat", "cat", "cmp", "comm", "cut", "diff", "head", "hexdump", "less", "more"),
    *("mv", "nl", "od", "paste", "rev", "sort", "source", ".", "strings", "tac", "tail", "tar"),
    *("uniq", "wc", "xxd", "zcat", "zip"),
)
_MORE = Word("", "", known=False)  # The arguments that `xargs` adds.


@frozen
class Command:
    text: str  # As written, with one space between words.
    plain: tuple[str, ...]  # With no quotes, no assignments and no folder before the program.
    hidden: bool = False  # What it runs is known only when it does.
    sure: str | None = None  # The start of `plain`, if the rest is known only when it runs.
    wraps: bool = False  # It does nothing but run the command that follows it.
    fed: bool = False  # `xargs` or `find` gives it more arguments.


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
    text = " ".join(word.raw for word in written if word is not _MORE)
    latent = any(_LATENT.search(word.value) for word in written)
    words = list(dropwhile(lambda word: ASSIGNMENT.match(word.raw), written))
    if not words:
        line.parts.append(Command(text, (), latent))
        return
    name, rest = posixpath.basename(words[0].value), words[1:]
    code = _code(name, rest)
    wrapped = _wrapped(name, rest)
    own, needed = rest[: len(rest) - sum(map(len, wrapped))], [words[0], *(code or ())]
    if name in _WRAPPERS:  # An expansion among its own arguments could hold the command.
        needed += own
    hidden = latent or code is None or not all(word.known for word in needed)
    plain = (name, *(word.value for word in rest if word is not _MORE))
    known = len(list(takewhile(lambda word: word.known, rest)))
    sure = " ".join(plain[: known + 1]) if known < len(rest) else None
    assigns = any(ASSIGNMENT.match(word.value) for word in own)
    wraps = any(wrapped) and not (hidden or assigns) and bool(_HARMLESS.match(text))
    line.parts.append(Command(text, plain, hidden, sure, wraps, _MORE in rest))
    if code:
        _script(" ".join(word.value for word in code), line, depth + 1)
    for inner in filter(None, wrapped):
        _command(_fed(rest, inner) if name == "xargs" else inner, line, depth + 1)


def files_of(command: Command) -> list[tuple[str, str, bool]]:
    """The paths that a well-known program is told to "read" or to "write". They may be globs.

    With each comes whether a folder stands for all that it holds, as a destination does not.
    """
    name, *words = (*(command.plain or ("",)), *["$@"] * command.fed)
    options = [word for word in words if word.startswith("-")]
    files = [word for word in words if not re.fullmatch(r"-.*|\d*", word, re.DOTALL)]
    if name in _SCRIPTED and not any(
        re.match(r"-f|-e.|--(file|regexp=|expression=)", each) for each in options
    ):
        files = files[1:]
    if _SEARCH.match(" ".join(command.plain)) and len(files) <= sum(
        bool(_VALUED.fullmatch(option)) for option in options
    ):
        files.append(".")
    sources = set(files[:-1] if name in (*_COPIERS, "mv") and "-t" not in options else files)
    in_place = name == "sed" and any(re.match(r"-\w*i|--in", option) for option in options)
    read = files if name in _READERS else []
    written = files if name in _WRITERS or in_place else files[-1:] * (name in _COPIERS)
    uses = (("read", read), ("write", written))
    return [(use, file, file in sources) for use, some in uses for file in some]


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


def _fed(arguments: list[Word], command: list[Word]) -> list[Word]:
    """The command of `xargs`, with its input at the end or wherever `-I` puts it."""
    own = " ".join(word.value for word in arguments[: len(arguments) - len(command)])
    mark = re.search(r"(?<!\S)(?:-[0rtpx]*I ?|-[0rtpx]*i|--rep\w*=?)(\S*)", own)
    return _filled(command, mark[1] or "{}") if mark else [*command, _MORE]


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
