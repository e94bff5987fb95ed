"""What rules must know of the built-in tools before any call, and which can never match."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from warnings import warn

from attrs import evolve

from effectagent.core.run.permissions import choices, matches, verdict
from effectagent.domain import Access, AgentSpec, Rule
from effectagent.services import Tool
from effectagent.tool_names import BUILTIN

FAMILIES = {"read": "read", "grep": "read", "glob": "read", "edit": "edit", "write": "edit"}
PATH_GUARDS = ("outside", "secret", "protected")
PATH_TOOLS = (*FAMILIES, *PATH_GUARDS)
GUARDS = (*PATH_GUARDS, "unparsed", "destructive")
MUTATING = "mcp_mutating"  # The family of each MCP tool that its server does not mark read-only.
PLAN = (Rule("edit", "*", "deny"), Rule(MUTATING, "*", "deny"))  # An agent may look, but not edit.
_QUOTED = re.compile(r"""\\.|'[^']*'|"[^"]*"|\$\([^)]*\)|\[\[.*\]\]|\(\(.*\)\)""")
_JOINED = re.compile(r"&&|[|;]|\S\s+[<>]")
_SCOPED = re.compile(r"[(:]").search
_FOLDER = re.compile(r"/[^*?{[\0]*(?=/|$)")


def access_to(tool: str, target: str) -> Access:
    """How the built-in tool of that name would say that it acts on `target`."""
    if tool == "bash":
        return Access(tool, target, kind="command")
    return Access(tool, target, family=FAMILIES.get(tool, ""))


def is_narrower(rule: Rule, other: Rule) -> bool:
    """Whether `other` covers all that `rule` does, and more."""
    return _covers(other, rule) and not _covers(rule, other)


def _covers(wide: Rule, narrow: Rule) -> bool:
    access = access_to(narrow.tool.lower(), narrow.pattern.removeprefix("./").replace("//", "/"))
    return verdict([[evolve(wide, action="deny")]], access) == "deny"


def unknown_tool(rule: Rule, own: Collection[str] = ()) -> str | None:
    """A warning, if the rule names no built-in or `own` tool. MCP tools are not known yet."""
    name = rule.tool.lower().partition(".")[0]
    known = [*BUILTIN, *own, *GUARDS, "env", "find_tools"]
    if name.startswith("mcp_") or any(matches(name, each.lower()) for each in known):
        return None
    hint = "".join(f": did you mean {each}?" for each in get_close_matches(name, known, 1))
    return f"a rule names {rule.tool!r}, which is no tool{hint}"


def idle_pattern(rule: Rule) -> str | None:
    """A warning, if no call of the rule's tool could have such a target."""
    reason = _reason(rule.tool.lower(), rule.pattern, rule.action == "allow")
    return reason and f"the rule {f'{rule.tool}:{rule.pattern}'!r:.120} can never match: {reason}"


def _reason(tool: str, pattern: str, allows: bool) -> str | None:
    if re.fullmatch(r"""(["'`]).*\1""", pattern) and pattern.count(pattern[0]) == 2:
        return "leave out the quotes"
    second = rf"(?i)(?:,\s*(?:bash|read|edit|write|task)|\s{re.escape(tool)})[:(]"
    if re.search(second, _QUOTED.sub("x", pattern)):
        return "it holds a second rule, so give each on its own"
    if tool == "bash" and allows and _JOINED.search(_QUOTED.sub("x", pattern)):
        return "each command and redirection of a line is judged alone, so give each its own rule"
    if tool == "bash" and not "".join(pattern.split()).isprintable():
        return "it holds an invisible character, so type it again"
    if tool == "bash" and re.match(r"\^|\.\*", pattern):
        return "a pattern is not a regex; * is any text"
    if tool in PATH_TOOLS:
        if re.search(r"\\[\w*.]", pattern):
            return "write a path with /, not \\"
        if re.match(r"\$\{?[A-Z_]+\}?/|!", pattern):
            return "variables and ! have no meaning in a path"
        if allows and ".." in pattern.split("/"):
            return "write a path outside the workspace as an absolute one"
        if allows and not choices(pattern):
            return "its braces stand for too many paths"
    if allows and pattern != "*" and (tool.startswith("mcp__") or tool in ("todo", "recall")):
        return "that tool does not say what it acts on, so leave out the pattern"
    return None


def translated(rules: Iterable[Rule], own: Mapping[str, Tool]) -> tuple[Rule, ...]:
    """The rules in the names of our tools. One such as `deny("MultiEdit")` also stays as it is."""
    found: list[Rule] = []
    for rule in rules:
        twins = _twins(rule, own)
        found += twins if twins and rule.tool.lower() in BUILTIN else dict.fromkeys([rule, *twins])
    return tuple(found)


def _twins(rule: Rule, own: Mapping[str, Tool]) -> tuple[Rule, ...]:
    name = rule.tool.lower()
    is_builtin = any(matches(name, each) for each in BUILTIN)
    if any(matches(name, each.lower()) for each in own) or (is_builtin and not rule.glob):
        return ()
    # `shell` may be the tool of a `Tools` service that we cannot see, and must not allow `bash`.
    may_be_unseen = rule.tool == name and not (is_builtin or name.startswith("mcp__"))
    if rule.action == "allow" and may_be_unseen:
        return ()
    from effectagent.backends.agent_files.spelling import meaning  # It is slow to import.

    return meaning(rule)


def check(rules: Iterable[Rule], own: Mapping[str, Tool]) -> None:
    """A rule that can never match would fail open."""
    for rule in rules:
        if rule.pattern != "*" and rule.tool in own and not own[rule.tool].spec.guarded:
            problem = f"{rule.tool} does not say what it acts on, so no pattern can match it"
            raise ValueError(f"{problem}: give it `needs`, or drop {rule.pattern!r}")
        meant = [*_twins(rule, own), rule][0]
        if warning := unknown_tool(meant, own) or idle_pattern(meant):
            warn(warning, stacklevel=1)


def settled(spec: AgentSpec, own: Mapping[str, Tool]) -> AgentSpec:
    """`spec` with its rules followed and, unless a file's reader has done so, translated."""
    rules = spec.permissions
    if spec.path is None:
        scoped = (Rule.parse(text, "deny") for text in spec.disallowed_tools if _SCOPED(text))
        rules = translated((*rules, *scoped), own)
    return evolve(spec, permissions=followed(rules)) if rules else spec


def followed(rules: Sequence[Rule]) -> tuple[Rule, ...]:
    """Each rule, and after it the same for the real path, since that is what gets judged.

    Only the links of restrictions are followed, since one in the workspace could lead anywhere.
    """
    named = [_FOLDER.match(r.pattern) for r in rules if r.action != "allow" and _on_paths(r)]
    links = {m[0].rstrip("/"): os.path.realpath(m[0]).rstrip("/") for m in named if m}
    found: list[Rule] = []
    for rule in rules:
        twins = (
            evolve(rule, pattern="/" * rule.glob + real + rule.pattern.removeprefix(link))
            for link, real in links.items()
            if _on_paths(rule) and f"{rule.pattern}/".startswith(f"{link}/")
        )
        found += [rule, *dict.fromkeys(twin for twin in twins if twin not in rules)]
    return tuple(found)


def _on_paths(rule: Rule) -> bool:
    is_relative = rule.glob and not rule.pattern.startswith("//")
    return not is_relative and any(matches(rule.tool.lower(), tool) for tool in FAMILIES)
