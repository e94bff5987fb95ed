"""Judging what a call would do. Every rule set after the caller's can only narrow."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from effectagent.domain import Access, Rule
from effectagent.domain.permissions import Action

_STRICTNESS = ("allow", "ask", "deny").index
FAMILIES = {"write": "edit", "grep": "read", "glob": "read"}
PATH_TOOLS = ("read", "write", "edit", "glob", "grep", "outside")
_MAX_CHOICES = 1000
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")

HOOK_ASKS = "hook asks"  # How a command hook's question meets the rules. No tool has this name.
# No wildcard covers these. The two tools only show what the agent has had or may have.
_OWN = ("recall", "find_tools", HOOK_ASKS)


def matches(pattern: str, text: str) -> bool:
    """`*` is any text and `?` any character. `git *` also matches a bare `git`."""
    if pattern == "*" or pattern == text:
        return True
    if pattern.endswith(" *"):
        text += " "
    # In a rule `[` is only a bracket, as in `[ -f x ]` or `pages/[id].tsx`.
    return fnmatchcase(text, pattern.replace("[", "[[]"))


@functools.lru_cache(maxsize=256)
def choices(pattern: str) -> tuple[str, ...]:
    """The patterns that braces, as in `*.{pem,key}`, stand for. Empty if there are too many."""
    waiting, found = [pattern], []
    for _ in range(_MAX_CHOICES):
        text = waiting.pop()
        if braces := _BRACES.search(text):
            before, after = text[: braces.start()], text[braces.end() :]
            waiting += [before + option + after for option in braces[1].split(",")]
            continue
        found.append(text)
        if not waiting:
            return tuple(found)
    return ()


def _names(rule: Rule, *names: str) -> bool:
    if names[0] in _OWN:
        return rule.tool.lower() == names[0]
    return any(name and matches(rule.tool.lower(), name.lower()) for name in names)


def _lifts(pattern: str, guard: str) -> bool:
    """Whether a pattern shows that its writer meant the guarded thing."""
    if guard == "outside":
        return _is_absolute(pattern)
    return guard == "secret" and ".env" in pattern.lower()


def _is_absolute(pattern: str) -> bool:
    return pattern.startswith(("/", "~/")) or pattern[1:3] == ":/"


def _covers_path(pattern: str, action: Action, access: Access) -> bool:
    """A folder covers what it holds. A rule that restricts is read the widest way.

    So, as in an ignore file, a restriction with no slash covers that name at any depth.
    """
    anywhere = action != "allow" and "/" not in pattern.rstrip("/") and pattern.strip("./~")
    pattern = f"*/{pattern}" if anywhere else pattern.removeprefix("./") or "."
    pattern += "/" * (pattern == "~")
    paths = ["/" if access.target == "." else access.target]  # The workspace is no dotfile.
    # Only then, or `*test*` would match every file of a workspace under /home/test.
    if _is_absolute(pattern):
        paths.append(access.alias)
    if pattern.rstrip("/") == ".":
        return not _is_absolute(access.target)
    if action != "allow":
        if upward := re.match(r"(\.\.(/|$))+", pattern):  # The workspace is not known here.
            if not _is_absolute(access.target):
                return False
            pattern = f"*/{pattern[upward.end() :]}"
        if pattern.startswith("~/"):  # Nor is the home folder.
            pattern = "*" + pattern[1:]
        if pattern.startswith("*/"):
            paths.append("/" + paths[0])
        # Many file systems ignore case.
        pattern, paths = pattern.lower(), [path.lower() for path in paths]
    for form in {pattern, pattern.replace("**/", "")}:
        # Allowing `*.md` does not allow a folder that is named so.
        as_is = form.endswith("*") or (action == "allow" and "*" in form.rpartition("/")[2])
        folder = form if as_is else form.rstrip("/") + "/*"
        if any(matches(form, path) or matches(folder, path + "/") for path in filter(None, paths)):
            return True
    return False


def _applies(rule: Rule, access: Access) -> bool:
    if not _names(rule, access.guard):
        if not _names(rule, access.tool, access.family):
            return False
        if access.guard and rule.action == "allow" and not _lifts(rule.pattern, access.guard):
            return False
    if not access.target and rule.action != "allow" and rule.tool != "*":
        return True  # The tool does not say what it acts on, so the pattern may be meant.
    if rule.pattern != "*" and access.family in ("read", "edit"):
        paths = choices(rule.pattern) or ("*",) * (rule.action != "allow")
        return any(_covers_path(pattern, rule.action, access) for pattern in {rule.pattern, *paths})
    patterns, targets = [rule.pattern], [access.target]
    if access.tool == "bash" and rule.pattern.endswith(":*"):  # Claude Code's way to write ` *`.
        patterns.append(rule.pattern[:-2] + " *")
    if rule.action != "allow":
        # `rm *` denies `/bin/rm x`, but `git *` does not allow `./git`.
        targets += filter(None, [access.alias])
        if access.tool == "bash":  # And `rm` denies `rm x`, but `git` does not allow `git push`.
            patterns += [rule.pattern + " *", _spaced(rule.pattern) + " *"]
    return any(matches(pattern, target) for pattern in patterns for target in targets)


def _spaced(pattern: str) -> str:
    """A command's start with plain, single spaces. A pasted rule may have no-break ones."""
    return " ".join(pattern.removesuffix(":*").split()).removesuffix(" *")


def verdict(rules: Sequence[Sequence[Rule]], access: Access) -> Action:
    """Judge one access by sets of rules, and give "allow", "ask" or "deny".

    Within a set, the last match wins. Across sets, the strictest does. The first set is the
    caller's, and only it can be more lenient than the access's default.
    """
    result = access.default
    for depth, own in enumerate(rules):
        for rule in reversed(own):
            if _applies(rule, access):
                result = max(result, rule.action, key=_STRICTNESS) if depth else rule.action
                break
    return result


def is_narrower(rule: Rule, other: Rule) -> bool:
    """Whether `other` covers all that `rule` does, and more."""

    def covers(wide: Rule, narrow: Rule) -> bool:
        tool = narrow.tool.lower()
        access = Access(tool, narrow.pattern, family=FAMILIES.get(tool, tool))
        return _applies(Rule(wide.tool, wide.pattern, "deny"), access)

    return covers(other, rule) and not covers(rule, other)


def is_denied(rules: Sequence[Sequence[Rule]], tool: str) -> bool:
    """Whether no call of the tool could be allowed, so that offering it is pointless."""
    for own in rules:
        for rule in reversed(own):
            if _names(rule, tool, FAMILIES.get(tool.lower(), "")):
                if rule.action != "deny":
                    break
                if rule.pattern == "*":
                    return True
    return False


def is_restricted(rules: Sequence[Sequence[Rule]], tool: str) -> bool:
    """Whether a rule singles out some calls of the tool, so that it matters which one this is."""
    return any(
        rule.action != "allow"
        and rule.pattern != "*"
        and _names(rule, tool, FAMILIES.get(tool, ""))
        for own in rules
        for rule in own
    )


def could_be_restricted(rules: Sequence[Sequence[Rule]], start: str) -> bool:
    """Whether the rest of a command that begins with `start` could bring it under a restriction.

    So `git $action` could be a denied `git push`, but `git log $range` could not.
    """
    for own in rules:
        for rule in own:
            if rule.action != "allow" and _names(rule, "bash"):
                pattern = " ".join(re.sub(r":\*$", " *", rule.pattern).split())
                head = re.split(r"[*?]", pattern)[0]
                near = head and (head.startswith(f"{start} ") or f"{start} ".startswith(head))
                if near and not _applies(rule, Access("bash", start)):  # Else it is judged already.
                    return True
    return False
