"""The files that a line of bash would touch, so far as the line shows, for the rules on paths."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice

from attrs import evolve

from effectagent.backends.local.text import lineage, real
from effectagent.coding import git
from effectagent.coding.tools import paths
from effectagent.coding.tools.paths import Rules, accesses, child, hinted, on_some_paths
from effectagent.coding.tools.shell_commands import Command
from effectagent.coding.tools.shell_syntax import Redirect
from effectagent.domain import Access, ToolError
from effectagent.kernel import Do, blocking, service
from effectagent.rules import choices, matches, verdict
from effectagent.services import Files, Location

_MAX_FOLDERS = 32
_MAX_SEARCHED = 5000  # Folders.
_NO_FILE = re.compile(r"/dev/(null|stdin|stdout|stderr|fd/[012])")
_SCRIPTED = ("awk", "egrep", "fgrep", "grep", "jq", "rg", "sed", "yq")  # The first operand is none.
_SEARCH = re.compile(r"rg |[ef]?grep (.* )?(-\w*[rR]|--(dereference-)?rec)", re.DOTALL)
_VALUED = re.compile(r"-[egtT]|--(glob|type|include|exclude(-dir)?)")  # Options of a search.
_FILTER = re.compile(r"\0(--include|--exclude|--glob|-g)[=\0](!?)([^\0]*)")
_FOREIGN = (".git", "node_modules", "site-packages")  # A `.env` in there is not the user's.
_COPIERS = ("cp", "install", "ln", "rsync", "scp")
_DEEP = (*_COPIERS, "diff", "tar", "zip")  # Like a search, they read all that a folder holds.
_WRITERS = ("chmod", "mv", "rm", "shred", "tee", "touch", "truncate", "unlink")
_READERS = (
    *(*_SCRIPTED, *_COPIERS, "mv", "source", ".", "tar", "zcat", "zip"),
    *("base64", "bat", "cat", "cmp", "comm", "cut", "diff", "head", "hexdump", "less", "more"),
    *("nl", "od", "paste", "rev", "sort", "strings", "tac", "tail", "uniq", "wc", "xxd"),
)
_GIT_SHOWS = {  # Git's commands that give out what files hold, and the options that make them.
    r"show|diff.*|grep|cat-file|blame|annotate|archive|bundle|format-patch|range-diff": "",
    r"fast-export|whatchanged|unpack-file|checkout-index": "",
    r"log|reflog|list": r"-\w*[pucLU]|--(patch|.*diff|color-words|unified|cc|binary)",
    r"add|commit|status|stash|checkout|restore|reset": r"-[a-z]*[pv]|--(patch|verbose)",
}
_files = service(Files)


def running(text: str, alias: str = "", guard: str = "") -> Access:
    return Access("bash", text, "ask", guard=guard, alias=alias, kind="command")


class Operands:
    """Takes the parts of a line in turn."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._folders: list[str] | None = ["."]  # Wherever a `cd` may have led. None is anywhere.
        # `cat *` does not open a key, but a rule for all of bash does.
        broad = (r for own in rules[:1] for r in own if (r.action, r.pattern) == ("allow", "*"))
        self._free = any(matches(rule.tool.lower(), "bash") for rule in broad)

    def follow(self, command: Command) -> None:
        if self._folders and command.plain[:1] in (("cd",), ("pushd",)):
            target = command.plain[-1] if command.plain[1:] else "~"
            lost = re.search(r"[$`*?[{]", target) or len(self._folders) >= _MAX_FOLDERS
            self._folders = None if lost else [*dict.fromkeys(self._folders + self._at(target))]

    def redirection(self, redirect: Redirect) -> Do[list[Access], ToolError]:
        operator, target, found = redirect.operator, redirect.target, list[Access]()
        copies = operator in ("<&", ">&") and re.fullmatch(r"[0-9]+-?", target.value)
        for sign, tool in ("<", "read"), (">", "write"):
            if sign in operator and not (copies or _NO_FILE.fullmatch(target.value)):
                found.append(asked := running(f"{sign} {target.raw}", f"{sign} {target.value}"))
                for path in self._at(target.value):
                    with suppress(ToolError):  # Then bash cannot open it either.
                        found += map(_opening, (yield from paths.touching(tool, path)))
                known = target.known and self._is_placed(target.value)
                if not known and on_some_paths(self._rules, tool):
                    found.append(evolve(asked, guard="unparsed"))
        return found

    def command(self, command: Command) -> Do[list[Access], ToolError]:
        """`cat secrets/a` is a read. `cat $f` and `grep -r x .` ask if they may be a denied one."""
        found, doubt = [], (yield from self._may_show(command))
        for tool, word, whole in _files_of(command):
            limits, word = on_some_paths(self._rules, tool), _homely(word)
            doubt |= bool(limits and (re.search("[$`]", word) or not self._is_placed(word)))
            for path in (path for each in choices(word) for path in self._at(each)):
                judged = limits or not self._free or paths.is_guarded(path)
                for at in (yield from _located(path)) if judged else ():
                    for access in accesses(tool, at):
                        if self._free or (tool, access.guard) != ("read", "secret"):
                            access = _opening(access)
                        if access.default == "ask" or verdict([limits], access) != "allow":
                            found.append(access)
                    if limits and whole and at.kind == "folder" and not doubt:
                        doubt = yield from _holds_restricted(tool, at, [limits])
                    if whole and at.kind == "folder" and tool == "read" and not self._free:
                        found += yield from self._keys(command.plain, at)
        return found + [running(command.text, guard="unparsed")] * doubt

    def _keys(self, words: tuple[str, ...], top: Location) -> Do[list[Access], ToolError]:
        """A command that goes through a folder reads its keys, as `cat .env` does."""
        searches = _SEARCH.match(" ".join(words))
        if not (searches or words[0] in _DEEP):
            return []
        is_opened, found = _searched(words if searches else ("",)), list[Access]()
        is_hinted = hinted([], ".env", "id_", *paths.KEYS)

        def note(at: Location, kind: str) -> None:
            name = posixpath.basename(at.path)
            if kind != "folder" and is_hinted(at.path.lower()) and is_opened(name):
                keys = (a for a in accesses("read", at) if a.guard == "secret")
                found.extend(a for a in keys if verdict(self._rules, a) != "allow")

        if (yield from _walk(top, note, _FOREIGN)):
            found.append(evolve(accesses("read", top)[0], default="ask", guard="secret"))
        return found

    def _may_show(self, command: Command) -> Do[bool, ToolError]:
        """Whether another program is told of a restricted file, or git may show a copy of one."""
        (name, *words), limits = command.plain or ("",), [on_some_paths(self._rules, "read")]
        if not limits[0] or name in (*_READERS, *_WRITERS, "cd", "echo", "printf"):
            return False
        # What git is told in several words is a message.
        told = " ".join(_homely(word) for word in words if name != "git" or " " not in word)
        is_hinted = hinted(limits)
        for word in {*words, *re.findall(r"[\w./~*?-]+", told)}:
            for path in self._at(word) if is_hinted(word.lower()) else ():
                there = (at for at in (yield from _located(path)) if at.kind != "missing")
                if any(_is_restricted("read", at, limits) for at in there):
                    return True
        if name != "git" or not _git_shows(words):
            return False
        for path in self._at(words[words.index("-C") + 1] if "-C" in words[:-1] else "."):
            for at in (yield from _located(path)):
                if (yield from blocking(partial(_git_holds, at, _git_paths(words), limits))):
                    return True
        return self._folders is None

    def _at(self, path: str) -> list[str]:
        folders = self._folders or ["."]
        return [path] if path.startswith(("~", "/")) else [posixpath.join(f, path) for f in folders]

    def _is_placed(self, path: str) -> bool:
        return self._folders is not None or path.startswith(("/", "~"))


def _files_of(command: Command) -> Iterator[tuple[str, str, bool]]:
    """The paths that a well-known program is told to "read" or to "write". They may be globs.

    With each comes whether a folder stands for all that it holds, as a destination does not.
    """
    name, *words = (*(command.plain or ("",)), *["$@"] * command.fed)
    options = [word for word in words if word.startswith("-")]
    files = [word for word in words if not re.fullmatch(r"-.*|\d*", word, re.DOTALL)]
    if name == "git" and _git_shows(words):
        yield from (("read", file.rpartition(":")[2], False) for file in files if ":" in file[:-1])
        yield from [("read", ".", True)] * bool({"--no-index", "--untracked"} & {*options})
    scripted = any(re.match(r"-f|-e.|--(file|regexp=|expression=)", each) for each in options)
    files = files[1:] if name in _SCRIPTED and not scripted else files
    values = sum(bool(_VALUED.fullmatch(option)) for option in options)
    if _SEARCH.match(" ".join(command.plain)) and len(files) <= values:
        files.append(".")
    sources = set(files[:-1] if name in (*_COPIERS, "mv") and "-t" not in options else files)
    in_place = name == "sed" and any(re.match(r"-\w*i|--in", option) for option in options)
    written = files if name in _WRITERS or in_place else files[-1:] * (name in _COPIERS)
    for tool, some in ("read", files * (name in _READERS)), ("write", written):
        yield from ((tool, file, file in sources) for file in some)


def _searched(words: tuple[str, ...]) -> Callable[[str], bool]:
    """Whether a search opens a file of some name. The last of its filters that matches decides."""
    line, filters = "\0".join(words), list[tuple[str, bool]]()
    for flag, negated, glob in _FILTER.findall(line):
        wanted = flag != "--exclude" and not negated
        filters += [(each.rpartition("/")[2] if wanted else each, wanted) for each in choices(glob)]
    dotted = words[0] != "rg" or re.search(r"\0(--(hid|unr|type|iglob)|-\w*[.ut])", line)

    def is_opened(name: str) -> bool:
        usual = not (filters and filters[0][1]) and bool(dotted or name[0] != ".")
        return next((wanted for glob, wanted in filters[::-1] if fnmatchcase(name, glob)), usual)

    return is_opened


def _git_shows(words: list[str]) -> bool:
    return any(
        any(re.fullmatch(name, word) for word in words) and any(re.match(option, w) for w in words)
        for name, option in _GIT_SHOWS.items()
    )


def _git_paths(words: list[str]) -> set[str]:
    """The last names of the paths that git keeps to, as in `-- src` or `HEAD:src/a.py`, if any."""
    named = words[words.index("--") + 1 :] if "--" in words else []
    if words[0] == "show" and all(":" in word for word in words[1:]):
        named = [word.partition(":")[2] for word in words[1:]]
    names = {posixpath.basename(path.rstrip("/")) for path in named if ":" not in path}
    plain = all(re.fullmatch(r"\.?\w[\w .-]*", name) for name in names) and ":" not in str(named)
    return names if plain else set()


def _git_holds(at: Location, names: set[str], limits: Rules) -> bool:
    """Whether the repository there has a copy of a restricted file, under one of `names`."""
    top = lineage(real(at.path))[0]
    pathspecs = [f":(icase)*{hint}*" for hint in paths.hints(limits)]
    held = git.copies(str(top), *pathspecs) if os.path.lexists(top / ".git") else ()
    shown = (path for path in held if not names or names & {*path.split("/")})
    return any(_is_restricted("read", evolve(at, path=path, named=path), limits) for path in shown)


def _holds_restricted(tool: str, top: Location, limits: Rules) -> Do[bool, ToolError]:
    """Whether `limits` cover something below `top`. They may, if it is too large to search."""
    is_hinted = hinted(limits)

    def is_limited(at: Location, kind: str) -> object:
        return is_hinted(f"{at.path}/{at.named}".lower()) and _is_restricted(tool, at, limits)

    return _walk(top, is_limited)


def _walk(
    top: Location, stops: Callable[[Location, str], object], skipped: tuple[str, ...] = ()
) -> Do[bool, ToolError]:
    """Whether the walk below `top` ended early: at an entry that `stops` it, or for its size."""
    waiting = [top]
    for folder in islice(waiting, _MAX_SEARCHED):
        with suppress(ToolError):
            for name, kind in (yield from _files.entries(folder.path)).items():
                if stops(at := child(folder, name), kind):
                    return True
                waiting += [at] * (kind == "folder" and name not in skipped)
    return len(waiting) > _MAX_SEARCHED


def _is_restricted(tool: str, at: Location, limits: Rules) -> bool:
    return any(verdict(limits, evolve(a, default="allow")) != "allow" for a in accesses(tool, at))


def _located(path: str, literal: bool = False) -> Do[list[Location], ToolError]:
    """The path, and those that it stands for if it is a glob."""
    found = []
    with suppress(ToolError):
        found += [] if _NO_FILE.fullmatch(path) else [(yield from _files.locate(path))]
    if not literal and (wild := re.match(r"(?s)([^*?[]*/)([^/]*[*?[][^/]*)(.*)", path)):
        folder, pattern, rest = wild.groups()
        with suppress(ToolError):
            for name in (yield from _files.entries((yield from _files.locate(folder)).path)):
                if fnmatchcase(name, pattern) and (name[0] != "." or pattern[0] == "."):
                    found += yield from _located(folder + name + rest, bool({*"*?["} & {*name}))
    return found


def _homely(word: str) -> str:
    return re.sub(r"^\$(HOME|\{HOME\})(?=/|$)", "~", word)


def _opening(access: Access) -> Access:
    """A command that is allowed needs no more leave to open a file, unless it is protected."""
    return access if access.guard == "protected" else evolve(access, default="allow")
