"""The tool `bash`, and what a line of it asks permission for."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Annotated, Protocol, TypeAlias

from attrs import evolve

from effectagent.backends.rules.builtin import FAMILIES, PATH_GUARDS
from effectagent.coding.tools.paths import KEYS, accesses, child, hinted, is_guarded, touching
from effectagent.coding.tools.shell_commands import DESTRUCTIVE, Command, analyse, files_of
from effectagent.coding.tools.shell_syntax import Redirect
from effectagent.domain import Access, Rule, RunError, ToolError
from effectagent.domain.log import Spawned
from effectagent.features.function_tools.function import tool
from effectagent.features.jobs.services import Jobs, label
from effectagent.kernel import Do, Effect, MissingService, blocking, catch, service
from effectagent.rules import choices, matches, verdict
from effectagent.services import Files, Location, Shell, ToolContext, ToolOutput

_MAX_BYTES = 130_000  # Linux takes no longer argument.
_SECONDS = 120
_MAX_SECONDS = 3600
_MAX_JOB_SECONDS = 604_800  # A week. A user's own shell may not take an endless timeout.
_MAX_FOLDERS = 32
_MAX_SEARCHED = 5000  # Folders.
_OPERATOR = re.compile(r"[|&;<>]+")
_NO_FILE = re.compile(r"/dev/(null|stdin|stdout|stderr|fd/[012])")
_Rules: TypeAlias = Sequence[Sequence[Rule]]
_Needs: TypeAlias = Do[list[Access], ToolError]


class Confinement(Protocol):
    """Only the sandbox provides this."""

    def is_confined(self) -> Effect[bool]:
        """Whether a sandbox holds commands to the rules on files, so that they need no approval."""


def _needs(command: str, context: ToolContext) -> _Needs:
    if not command.strip() or "\0" in command:
        raise ToolError("The command is empty or holds a NUL character.")
    if len(command.encode()) > _MAX_BYTES:
        raise ToolError(f"The command is over {_MAX_BYTES:,} bytes. Put it in a file.")
    rules, confined = context.view.profile.rules, False
    with suppress(MissingService):
        confined = yield from service(Confinement).is_confined()
    line = yield from blocking(lambda: analyse(command))
    found: list[Access] = []
    folders: list[str] | None = ["."]  # Wherever a `cd` may have led. None is anywhere.
    for part in line.parts:
        if isinstance(part, Redirect):
            found += yield from _redirection(part, folders, rules)
            continue
        found += _command(part, rules)
        if not confined:  # A sandbox holds every program to the rules on files by itself.
            found += yield from _operands(part, folders, rules)
        folders = _after(part, folders)
    found += [_running(r.pattern) for r in _restrictions(rules, "bash") if _spans(r, command)]
    if not (found and line.parsed):
        found.append(_running(command))
    if not line.parsed:
        found.append(_running(command, guard="unparsed"))
    if confined:
        # No sandbox can enforce a rule on commands, so a line that may hide one still asks.
        doubtful = any(rule.pattern != "*" for rule in _restrictions(rules, "bash"))
        found = [
            a if doubtful and a.guard == "unparsed" else evolve(a, default="allow") for a in found
        ]
    return [evolve(access, part_of="command") for access in dict.fromkeys(found)]


def _running(text: str, alias: str = "", guard: str = "") -> Access:
    return Access("bash", text, "ask", guard=guard, alias=alias, kind="command")


def _command(part: Command, rules: _Rules) -> list[Access]:
    plain = _running(part.text, " ".join(part.plain))
    found = [evolve(plain, default="allow") if part.wraps else plain]
    if part.plain[:1] == ("find",) and any(map(DESTRUCTIVE.fullmatch, part.plain)):
        # `find *` does not allow it. A rule for all of bash does, or one that names the action.
        found.append(evolve(plain, guard="destructive", lifted_by=rf"^\*$|{DESTRUCTIVE.pattern}"))
    limits = [rule for rule in _restrictions(rules, "bash") if rule.pattern != "*"]
    if any(part.hidden or _could_meet(part.sure, rule) for rule in limits):
        found.append(_running(part.text, guard="unparsed"))
    return found


def _restrictions(rules: _Rules, *names: str) -> list[Rule]:
    limits = (rule for own in rules for rule in own if rule.action != "allow")
    return [rule for rule in limits if any(matches(rule.tool.lower(), name) for name in names)]


def _spans(rule: Rule, line: str) -> bool:
    """Whether a rule such as `curl * | sh`, which no one command could meet, is met by the line."""
    if not _OPERATOR.search(rule.pattern[1:]):
        return False
    pattern, text = (" ".join(_OPERATOR.sub(r" \g<0> ", t).split()) for t in (rule.pattern, line))
    return matches(f"* {pattern} *", f" {text}")


def _could_meet(start: str | None, rule: Rule) -> bool:
    """Whether the rest of a command that begins with `start` could bring it under the rule.

    So `git $action` could be a denied `git push`, but `git log $range` could not.
    """
    head = re.split(r"[*?]", " ".join(re.sub(r":\*$", " *", rule.pattern).split()))[0]
    if not (start and head and (head.startswith(f"{start} ") or f"{start} ".startswith(head))):
        return False
    return verdict([[evolve(rule, action="deny")]], _running(start)) != "deny"  # Else it is judged.


def _operands(part: Command, folders: list[str] | None, rules: _Rules) -> Do[list[Access]]:
    """`cat secrets/key` is a read. `cat $f` and `grep -r x .` ask if they may be a denied one."""
    found: list[Access] = []
    # `cat *` does not open a key, but a rule for all of bash does.
    free = any(_is_all_of_bash(rule) for own in rules[:1] for rule in own)
    for name, written, whole in files_of(part):
        limits, doubt = _on_some_paths(rules, name), False
        written = re.sub(r"^\$(HOME|\{HOME\})(?=/|$)", "~", written)
        paths = []
        for path in (_join(at, each) for each in choices(written) for at in folders or ["."]):
            if (limits or not free or is_guarded(path)) and not _NO_FILE.fullmatch(path):
                paths += yield from _expanded(path)
        for path in dict.fromkeys(paths):
            at = yield from catch(ToolError)(service(Files).locate(path))
            if isinstance(at, ToolError):
                continue
            for access in accesses(name, at):
                if free or (name, access.guard) != ("read", "secret"):
                    access = _opening(access)
                if access.default == "ask" or verdict([limits], access) != "allow":
                    found.append(access)
            if limits and whole and at.kind == "folder" and not doubt:
                doubt = yield from _holds_restricted(name, at, limits)
        placed = folders is not None or written.startswith(("/", "~"))
        if doubt or (limits and (re.search("[$`]", written) or not placed)):
            found.append(_running(part.text, guard="unparsed"))
    return found


def _is_all_of_bash(rule: Rule) -> bool:
    return (rule.action, rule.pattern) == ("allow", "*") and matches(rule.tool.lower(), "bash")


def _on_some_paths(rules: _Rules, name: str) -> list[Rule]:
    """The rules that single out paths which the tool of this name may not touch."""
    limits = _restrictions(rules, name, FAMILIES[name], *PATH_GUARDS)
    return [rule for rule in limits if rule.pattern != "*" or rule.tool in PATH_GUARDS]


def _holds_restricted(name: str, top: Location, limits: list[Rule]) -> Do[bool]:
    """Whether `limits` cover something below `top`. They may, if it is too large to search."""
    is_hinted, waiting = hinted([limits], ".env", "id_", *KEYS), [top]
    for folder in islice(waiting, _MAX_SEARCHED):
        entries = yield from catch(ToolError)(service(Files).entries(folder.path))
        for entry, kind in () if isinstance(entries, ToolError) else entries.items():
            at = child(folder, entry)
            judged = accesses(name, at) if is_hinted(f"{at.path}/{at.named}".lower()) else ()
            if any(verdict([limits], evolve(a, default="allow")) != "allow" for a in judged):
                return True
            waiting += [at] * (kind == "folder")
    return len(waiting) > _MAX_SEARCHED


def _expanded(path: str) -> Do[list[str]]:
    """The path, and those that it stands for if it is a glob."""
    wild = re.match(r"([^*?[]*/)([^/]*[*?[][^/]*)(.*)", path, re.DOTALL)
    if wild is None:
        return [path]
    (folder, pattern, rest), files, found = wild.groups(), service(Files), [path]
    names = yield from catch(ToolError)(files.locate(folder).bind(lambda f: files.entries(f.path)))
    for name in () if isinstance(names, ToolError) else names:
        if fnmatchcase(name, pattern) and (name[0] != "." or pattern[0] == "."):
            at = folder + name + rest
            found += [at] if re.search(r"[*?[]", name) else (yield from _expanded(at))
    return found


def _opening(access: Access) -> Access:
    """A command that is allowed needs no more leave to open a file, unless it is protected."""
    return access if access.guard == "protected" else evolve(access, default="allow")


def _after(command: Command, folders: list[str] | None) -> list[str] | None:
    if folders is None or command.plain[:1] not in (("cd",), ("pushd",)):
        return folders
    target = command.plain[-1] if command.plain[1:] else "~"
    if re.search(r"[$`*?[{]", target) or len(folders) >= _MAX_FOLDERS:
        return None
    return list(dict.fromkeys([*folders, *(_join(folder, target) for folder in folders)]))


def _join(folder: str, path: str) -> str:
    return path if path.startswith("~") else posixpath.join(folder, path)


def _redirection(redirect: Redirect, folders: list[str] | None, rules: _Rules) -> _Needs:
    operator, target = redirect.operator, redirect.target
    copies = operator in ("<&", ">&") and re.fullmatch(r"[0-9]+-?", target.value)
    if copies or _NO_FILE.fullmatch(target.value):
        return []
    found = []
    for sign, name in (("<", "read"), (">", "write")):
        if sign not in operator:
            continue
        asked = _running(f"{sign} {target.raw}", f"{sign} {target.value}")
        found.append(asked)
        for path in dict.fromkeys(_join(folder, target.value) for folder in folders or ["."]):
            with suppress(ToolError):  # Then bash cannot open it either.
                found += map(_opening, (yield from touching(name, path)))
        placed = folders is not None or target.value.startswith(("/", "~"))
        if _on_some_paths(rules, name) and not (target.known and placed):
            found.append(evolve(asked, guard="unparsed"))
    return found


@tool(local=True, concurrent=False, needs=_needs)
def bash(
    context: ToolContext,
    command: str,
    timeout: Annotated[float | None, "seconds: 120, or none in the background"] = None,
    background: bool = False,
) -> Do[ToolOutput, ToolError | RunError]:
    """Run a command in a new shell in the workspace. For a server, set background and use no &."""
    if timeout is not None and not timeout > 0:
        raise ToolError("timeout must be a number of seconds over 0.")
    if background:
        work = service(Shell).run(command, min(timeout or _MAX_JOB_SECONDS, _MAX_JOB_SECONDS))
        job = Spawned(context.key, label(command))
        needed = yield from _needs(command, context)
        writes = dict.fromkeys(access.target for access in needed if access.tool == "write")
        return (yield from service(Jobs).command(context, job, work, tuple(writes)))
    seconds = min(timeout or _SECONDS, _MAX_SECONDS)
    ended = yield from service(Shell).run(command, seconds)
    if ended.status == 0:
        return ToolOutput(ended.output or "[No output.]")
    note = f"[Exit code {ended.status}.]"
    if ended.status is None:
        note = f"[The command timed out after {seconds:g} s and was killed.]"
    return ToolOutput("\n".join(filter(None, (ended.output.rstrip("\n"), note))), is_error=True)
