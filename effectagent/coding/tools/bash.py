"""The tool `bash`, and what a line of it asks permission for."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from typing import Annotated

from attrs import evolve

from effectagent.coding.tools.paths import accesses
from effectagent.coding.tools.shell_commands import Command, analyse
from effectagent.coding.tools.shell_syntax import Redirect
from effectagent.core.run.permissions import could_be_restricted, is_restricted
from effectagent.domain import Access, Rule, RunError, ToolError
from effectagent.domain.log import Spawned
from effectagent.features.function_tools.function import tool
from effectagent.features.jobs.services import Jobs, label
from effectagent.kernel import Do, MissingService, blocking, catch, fail, service
from effectagent.services import ToolContext, ToolOutput
from effectagent.services.system import Confinement, Files, Shell

_MAX_BYTES = 130_000  # Linux takes no longer argument.
_SECONDS = 120
_MAX_SECONDS = 3600
_MAX_JOB_SECONDS = 604_800  # A week. A user's own shell may not take an endless timeout.
_MAX_FOLDERS = 32
_NO_FILE = re.compile(r"/dev/(null|stdin|stdout|stderr|fd/[012])")


def _needs(command: str, context: ToolContext) -> Do[list[Access], ToolError]:
    if not command.strip() or "\0" in command:
        yield from fail(ToolError("The command is empty or holds a NUL character."))
    if len(command.encode()) > _MAX_BYTES:
        yield from fail(ToolError(f"The command is over {_MAX_BYTES:,} bytes. Put it in a file."))
    rules = context.view.profile.rules
    line = yield from blocking(lambda: analyse(command))
    found: list[Access] = []
    folders: list[str] | None = ["."]  # Wherever a `cd` may have led. None is anywhere.
    for part in line.parts:
        if isinstance(part, Redirect):
            found += yield from _redirection(part, folders, rules)
            continue
        found.append(Access("bash", part.text, "ask", alias=" ".join(part.plain)))
        unsure = part.sure is not None and could_be_restricted(rules, part.sure)
        if unsure or (part.hidden and is_restricted(rules, "bash")):
            found.append(Access("bash", part.text, "ask", guard="unparsed"))
        folders = _after(part, folders)
    if not (found and line.parsed):
        found.append(Access("bash", command, "ask"))
    if not line.parsed:
        found.append(Access("bash", command, "ask", guard="unparsed"))
    if (yield from _is_confined()):
        # No sandbox can enforce a rule on commands, so a line that may hide one still asks.
        doubtful = is_restricted(rules, "bash")
        found = [
            a if doubtful and a.guard == "unparsed" else evolve(a, default="allow") for a in found
        ]
    return list(dict.fromkeys(found))


def _is_confined() -> Do[bool]:
    try:
        return (yield from service(Confinement).is_confined())
    except MissingService:
        return False


def _after(command: Command, folders: list[str] | None) -> list[str] | None:
    if folders is None or command.plain[:1] not in (("cd",), ("pushd",)):
        return folders
    target = command.plain[-1] if command.plain[1:] else "~"
    if re.search(r"[$`*?[{]", target) or len(folders) >= _MAX_FOLDERS:
        return None
    return list(dict.fromkeys([*folders, *(_join(folder, target) for folder in folders)]))


def _join(folder: str, path: str) -> str:
    return path if path.startswith("~") else posixpath.join(folder, path)


def _redirection(
    redirect: Redirect, folders: list[str] | None, rules: Sequence[Sequence[Rule]]
) -> Do[list[Access]]:
    operator, target = redirect.operator, redirect.target
    copies = operator in ("<&", ">&") and re.fullmatch(r"[0-9]+-?", target.value)
    if copies or _NO_FILE.fullmatch(target.value):
        return []
    found = []
    for sign, name in (("<", "read"), (">", "write")):
        if sign not in operator:
            continue
        asked = Access("bash", f"{sign} {target.raw}", "ask", alias=f"{sign} {target.value}")
        found.append(asked)
        for path in dict.fromkeys(_join(folder, target.value) for folder in folders or ["."]):
            at = yield from catch(ToolError)(service(Files).locate(path))
            if not isinstance(at, ToolError):  # Else bash cannot open it either.
                found += [evolve(access, default="allow") for access in accesses(name, at)]
        placed = folders is not None or target.value.startswith(("/", "~"))
        if not (target.known and placed) and is_restricted(rules, name):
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
        yield from fail(ToolError("timeout must be a number of seconds over 0."))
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
