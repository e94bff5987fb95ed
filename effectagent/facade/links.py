"""Rules that name a path through a symlink, when paths are judged by where they lead."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from attrs import evolve

from effectagent.domain import Rule
from effectagent.rules.permissions import FAMILIES, matches

_FOLDER = re.compile(r"/[^*?{\0]*(?=/|$)")


def followed(rules: Sequence[Rule]) -> tuple[Rule, ...]:
    """Each rule, and after it the same for the real path.

    Only the links of restrictions are followed, since one in the workspace could lead anywhere.
    """
    named = [_FOLDER.match(r.pattern) for r in rules if r.action != "allow" and _on_paths(r)]
    links = {m[0].rstrip("/"): os.path.realpath(m[0]).rstrip("/") for m in named if m}
    found: list[Rule] = []
    for rule in rules:
        twins = (
            evolve(rule, pattern=real + rule.pattern.removeprefix(link))
            for link, real in links.items()
            if _on_paths(rule) and f"{rule.pattern}/".startswith(f"{link}/")
        )
        found += [rule, *dict.fromkeys(twin for twin in twins if twin not in rules)]
    return tuple(found)


def _on_paths(rule: Rule) -> bool:
    return any(matches(rule.tool.lower(), tool) for tool in (*FAMILIES, *FAMILIES.values()))
