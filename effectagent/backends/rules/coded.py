"""Making the rules that were given in code hold, or saying that they cannot."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from warnings import warn

from attrs import evolve

from effectagent.backends.rules.builtin import FAMILIES, idle_pattern, unknown_tool
from effectagent.core.run.permissions import matches
from effectagent.domain import AgentSpec, Rule
from effectagent.presets.builtins import BUILTIN
from effectagent.services import Tool

_SCOPED = re.compile(r"[(:]").search
_FOLDER = re.compile(r"/[^*?{[\0]*(?=/|$)")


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
    if (
        rule.action == "allow"
        and rule.tool == name
        and not (is_builtin or name.startswith("mcp__"))
    ):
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
        if warning := unknown_tool(meant, [*BUILTIN, *own]) or idle_pattern(meant):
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
