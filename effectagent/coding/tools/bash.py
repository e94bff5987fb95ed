"""The tool `bash`, and what a line of it asks permission for."""

import re
from typing import Annotated

from attrs import evolve

from effectagent import tool
from effectagent.coding.tools.operands import Operands, running
from effectagent.coding.tools.paths import restrictions
from effectagent.coding.tools.shell_commands import DESTRUCTIVE, Command, Line
from effectagent.domain import Access, Rule, RunError, ToolError
from effectagent.domain.log import Spawned
from effectagent.features.jobs.services import Jobs, label
from effectagent.kernel import Do, blocking, provided, service
from effectagent.rules import matches, verdict
from effectagent.services import Shell, ToolContext, ToolOutput

_MAX_BYTES = 130_000  # Linux takes no longer argument.
_SECONDS = 120
_MAX_SECONDS = 3600
_MAX_JOB_SECONDS = 604_800  # A week. A user's own shell may not take an endless timeout.
_OPERATOR = re.compile(r"[|&;<>]+")


class Confinement:
    """The sandbox provides this. It holds commands to the rules on files, so they need not ask."""


def _needs(command: str, context: ToolContext) -> Do[list[Access], ToolError]:
    if not command.strip() or "\0" in command:
        raise ToolError("The command is empty or holds a NUL character.")
    if len(command.encode()) > _MAX_BYTES:
        raise ToolError(f"The command is over {_MAX_BYTES:,} bytes. Put it in a file.")
    rules, confined = context.view.profile.rules, (yield from provided(Confinement))
    line, operands = (yield from blocking(lambda: Line(command))), Operands(rules)
    limits = [rule for rule in restrictions(rules, "bash") if rule.pattern != "*"]
    found: list[Access] = []
    for part in line.parts:
        if not isinstance(part, Command):
            found += yield from operands.redirection(part)
            continue
        plain = running(part.text, " ".join(part.plain))
        found.append(evolve(plain, default="allow") if part.wraps else plain)
        if part.plain[:1] == ("find",) and any(map(DESTRUCTIVE.fullmatch, part.plain)):
            # `find *` does not allow it. A rule for all of bash does, or one that names the action.
            naming = rf"^\*$|{DESTRUCTIVE.pattern}"
            found.append(evolve(plain, guard="destructive", lifted_by=naming))
        if any(part.hidden or _could_meet(part.sure, rule) for rule in limits):
            found.append(running(part.text, guard="unparsed"))
        if not confined:  # A sandbox holds every program to the rules on files by itself.
            found += yield from operands.command(part)
        operands.follow(part)
    found += [running(rule.pattern) for rule in limits if _spans(rule, command)]
    if not (found and line.parsed):
        found += [running(command), running(command, guard="" if line.parsed else "unparsed")]
    if confined:  # No sandbox can enforce a rule on commands, so a line that may hide one asks.
        still = ["unparsed"] if limits else []
        found = [each if each.guard in still else evolve(each, default="allow") for each in found]
    return [evolve(access, part_of="command") for access in dict.fromkeys(found)]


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
    return verdict([[evolve(rule, action="deny")]], running(start)) != "deny"  # Else it is judged.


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
