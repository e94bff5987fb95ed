"""What touching a path amounts to, for the permission rules."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Sequence

from attrs import evolve

from effectagent.backends.rules.builtin import FAMILIES, PATH_TOOLS
from effectagent.coding.tools.guarded import guarded_places, is_guarded, is_secret
from effectagent.domain import Access, Rule, ToolError
from effectagent.kernel import Do, Effect, blocking, effect, service
from effectagent.rules import choices, matches, verdict
from effectagent.services import Files, Location, ToolContext

_ABSOLUTE = r"^(/|~/|.:/)"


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


def accesses(tool: str, at: Location, places: Sequence[str] = ()) -> list[Access]:
    """The place itself, each guard that it is under, and the name of a symlink to it.

    `places` are the workspace's `guarded_places`.
    """
    family = FAMILIES[tool]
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
            found.append(evolve(plain, default="ask", guard="outside", lifted_by=_ABSOLUTE))
        marks = {"secret": is_secret(path, at_home)}
        if family == "edit":
            held = (posixpath.basename(place) for place in places if within(place, path))
            marks["protected"] = is_guarded(inside or path) or next(held, "")
        for guard, mark in marks.items():
            if mark:  # A rule that spells out this name shows that its writer meant it.
                naming = f"(?i){re.escape(mark)}"
                found.append(evolve(plain, default="ask", guard=guard, lifted_by=naming))
    return found


@effect
def touching(tool: str, path: str) -> Do[list[Access], ToolError]:
    """All that the rules judge when `tool` works on `path`."""
    at = yield from service(Files).locate(path)
    writes = FAMILIES[tool] == "edit"
    places = (yield from blocking(lambda: guarded_places(at.workspace))) if writes else ()
    return accesses(tool, at, places)


def needs(tool: str) -> Callable[[str], Effect[list[Access], ToolError]]:
    """The `needs` of a tool that works on its argument `path`."""
    return lambda path: touching(tool, path)


def may_quote(at: Location, context: ToolContext) -> bool:
    """Whether an error about a call that was allowed may show what `read` would show of `at`."""
    verdicts = {(verdict(context.view.profile.rules, a), a.guard) for a in accesses("read", at)}
    return all(each[0] == "allow" or each == ("ask", "outside") for each in verdicts)


def on_paths(rules: Sequence[Sequence[Rule]]) -> list[tuple[Rule, str]]:
    """The rules that tell one path from another, each with every pattern that it stands for."""
    named = (r for own in rules for r in own if any(matches(r.tool.lower(), t) for t in PATH_TOOLS))
    spelt = ((r, {r.pattern, *(choices(r.pattern) or "*")}) for r in named if r.pattern != "*")
    return [(rule, pattern) for rule, patterns in spelt for pattern in patterns]


def hinted(rules: Sequence[Sequence[Rule]], *more: str) -> Callable[[str], object]:
    """A quick test of a path in lower case. If it fails, no rule's pattern covers that path."""
    parts = (re.split(r"\[.*\]|[*?/ ]", pattern.lower()) for _, pattern in on_paths(rules))
    runs = (max((run for run in each if run.strip(".~")), key=len, default="") for each in parts)
    return re.compile("|".join(["(?!)", *map(re.escape, {*runs, *more})])).search


def permitted(tool: str, start: Location, context: ToolContext) -> Callable[[Location], bool]:
    """Which files a running call on `start` may show, with no further question.

    Whatever `start` itself had to ask for has been approved, and that covers what lies below it.
    """
    rules = context.view.profile.rules
    approved = {(a.tool, a.guard) for a in accesses(tool, start) if verdict(rules, a) == "ask"}
    is_hinted = hinted(rules)
    usual: dict[tuple[str, str], str] = {}  # The verdicts on paths that no pattern covers.

    def check(at: Location) -> bool:
        below = within(start.path, at.path)
        if not below and not within(at.workspace, at.path):
            return False
        unusual = is_hinted(f"{at.path}/{at.named}".lower())
        for access in accesses(tool, at):
            kind = access.tool, access.guard
            if unusual:
                action: str = verdict(rules, access)
            else:
                action = usual.get(kind) or usual.setdefault(kind, verdict(rules, access))
            if action != "allow" and not (action == "ask" and below and kind in approved):
                return False
        return True

    return check
