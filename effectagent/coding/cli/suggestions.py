"""The rules that a person may allow at a question, so that calls like it ask no more."""

from __future__ import annotations

import posixpath
import re

from effectagent.core.session.rulings import grant_of, is_granted
from effectagent.domain import Access, Approve, Question

_PROGRAM = re.compile(r"[\w./+-]+(?: -m [\w.]+| (?:run )?[a-z][a-z-]*)?(?= |$)")
_PLACES = ("read", "edit")


def suggested(question: Question) -> list[str]:
    """Rules that together cover the question. Empty if there are none that are safe to offer."""
    rules = list(dict.fromkeys(map(_rule, question.accesses)))
    return rules if all(rules) and all(_covered(question, rules)) else []


def _rule(access: Access) -> str:
    tool, target = access.family or access.tool, access.target
    if access.guard == "unparsed" or not target.isprintable():
        return ""
    folder = posixpath.dirname(target)
    if tool in _PLACES and folder.strip("/") and access.guard != "secret":
        return "" if re.search(r"[*?{]", folder) else f"{tool}:{folder}/*"
    if tool not in _PLACES and access.alias and (program := _PROGRAM.match(target)):
        return f"{tool}:{program[0]} *"
    return "" if re.search(r"[*?{]", target) else f"{tool}:{target}" if target else tool


def stated(question: Question, text: str) -> str | None:
    """The rule that a typed pattern such as `pytest *` means. None if it misses the question."""
    for rule in (text, *(f"{each.family or each.tool}:{text}" for each in question.accesses)):
        named = rule != text or re.match(r"[\w-]+[:(]", text)  # A bare `*` is not every tool.
        if named and any(_covered(question, [rule])):
            return rule
    return None


def _covered(question: Question, rules: list[str]) -> list[bool]:
    try:
        grant = grant_of(question, Approve(allow=rules))
    except ValueError:
        grant = None
    return [bool(grant and is_granted([grant], question.call, each)) for each in question.accesses]
