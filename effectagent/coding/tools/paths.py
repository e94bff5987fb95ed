"""What touching a path amounts to, for the permission rules."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable

from attrs import evolve

from effectagent.core.run.permissions import FAMILIES, verdict
from effectagent.domain import Access, ToolError
from effectagent.kernel import Effect, service
from effectagent.services import ToolContext
from effectagent.services.system import Files, Location

_SECRET = re.compile(r"\.env(rc)?([-._~].*)?|.*\.env", re.IGNORECASE | re.DOTALL)
_TEMPLATES = (".example", ".sample", ".template", ".dist")


def within(folder: str, path: str) -> str | None:
    """`path` relative to `folder`, or None if it lies outside."""
    if path == folder:
        return "."
    start = folder.rstrip("/") + "/"
    return path[len(start) :] if path.startswith(start) else None


def shown(at: Location) -> str:
    """The name that the model knows a file by."""
    return within(at.workspace, at.named) or at.named


def child(folder: Location, name: str) -> Location:
    """A file below a folder, reached through no further symlink."""
    path, named = f"{folder.path.rstrip('/')}/{name}", f"{folder.named.rstrip('/')}/{name}"
    return Location(path, named, "file", folder.workspace, folder.home)


def accesses(tool: str, at: Location) -> list[Access]:
    """The place itself, a guard if it is outside or secret, and the name of a symlink to it."""
    family = FAMILIES.get(tool, tool)
    found = []
    for path in dict.fromkeys((at.path, at.named)):
        real = path == at.path
        inside, at_home = within(at.workspace, path), within(at.home, path)
        alias = f"~/{at_home}" if at_home and not inside else path
        asks = real and family == "edit"
        plain = Access(tool, inside or path, "ask" if asks else "allow", family, alias=alias)
        found.append(plain)
        if family == "read" != tool:  # So that allowing a search lifts no rule on reading.
            found.append(Access("read", plain.target, alias=alias, family=family))
        if real and not inside:
            found.append(evolve(plain, default="ask", guard="outside"))
        name = posixpath.basename(path)
        if _SECRET.fullmatch(name) and not name.lower().endswith(_TEMPLATES):
            found.append(evolve(plain, default="ask", guard="secret"))
    return found


def needs(tool: str) -> Callable[[str], Effect[list[Access], ToolError]]:
    """The `needs` of a tool that works on its argument `path`."""
    return lambda path: service(Files).locate(path).map(lambda at: accesses(tool, at))


def may_quote(at: Location, context: ToolContext) -> bool:
    """Whether an error about a call that was allowed may show what `read` would show of `at`."""
    verdicts = {(verdict(context.view.profile.rules, a), a.guard) for a in accesses("read", at)}
    return all(each[0] == "allow" or each == ("ask", "outside") for each in verdicts)


def permitted(tool: str, start: Location, context: ToolContext) -> Callable[[Location], bool]:
    """Which files a running call on `start` may show, with no further question.

    Whatever `start` itself had to ask for has been approved, and that covers what lies below it.
    """
    rules = context.view.profile.rules
    approved = {(a.tool, a.guard) for a in accesses(tool, start) if verdict(rules, a) == "ask"}

    def check(at: Location) -> bool:
        below = within(start.path, at.path)
        if not below and not within(at.workspace, at.path):
            return False
        for access in accesses(tool, at):
            action = verdict(rules, access)
            if action != "allow" and not (
                action == "ask" and below and (access.tool, access.guard) in approved
            ):
                return False
        return True

    return check
