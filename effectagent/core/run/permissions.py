"""Judging what a call would do. Every rule set after the caller's can only narrow."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from effectagent.domain import Access, Profile, Rule, ToolCall, ToolSpec
from effectagent.domain.permissions import Action

_STRICTNESS = ("allow", "ask", "deny").index
_MAX_CHOICES = 1000
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_is_absolute = re.compile(r"/|~/|.:/").match


def matches(pattern: str, text: str) -> bool:
    """Match as a rule does: `*` is any text, `?` any character, and `git *` covers a bare `git`."""
    if pattern == "*" or pattern == text:
        return True
    if pattern.endswith(" *"):
        text += " "
    # Here `[` is only a bracket, as in `[ -f x ]` or `pages/[id].tsx`.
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


def is_denied(rules: Sequence[Sequence[Rule]], spec: ToolSpec) -> bool:
    """Whether no call of the tool could be allowed, so that offering it is pointless."""
    for own in rules:
        for rule in reversed(own):
            if _names(rule, spec.named_only, spec.name, spec.family):
                if rule.action != "deny":
                    break
                if rule.pattern == "*":
                    return True
    return False


def on_arguments(rules: Sequence[Sequence[Rule]], call: ToolCall) -> Iterator[Access]:
    """What rules such as `refund.currency:USD` judge. An argument that was left out meets none."""
    if any(rule.tool.startswith(f"{call.name}.") for own in rules for rule in own):
        for name, value in json.loads(call.arguments).items():
            text = value if isinstance(value, str) else json.dumps(value)
            yield Access(f"{call.name}.{name}", text or '""', named_only=True)


def _names(rule: Rule, exactly: bool, *names: str) -> bool:
    tool = rule.tool.lower()
    return any(tool == n.lower() if exactly else matches(tool, n.lower()) for n in names if n)


def _applies(rule: Rule, access: Access) -> bool:
    pattern, restricts = rule.pattern, rule.action != "allow"
    if rule.glob and access.kind == "path" and pattern.startswith("/"):
        pattern = pattern[1:] if pattern.startswith("//") else "." + pattern
    if not _names(rule, False, access.guard):
        if not _names(rule, access.named_only, access.tool, access.family):
            return False
        meant = restricts or (access.lifted_by and re.search(access.lifted_by, pattern))
        if access.guard and not meant:
            return False
    if pattern == "*" or not access.target:  # With no target, a restriction may be meant for it.
        return pattern == "*" or (restricts and rule.tool != "*")
    if access.kind == "path":
        paths = {pattern, *(choices(pattern) or ("*",) * restricts)}
        return any(_covers_path(each, access, restricts, rule.glob) for each in paths)
    patterns = [pattern]
    if access.kind == "command":
        # `git:*` is `git *`. And `rm` denies `rm x`, but `git` does not allow `git push`.
        start = " ".join(re.sub(r"[:\s]\*$", "", pattern).split())
        patterns += [f"{start} *"] * (restricts or pattern.endswith(":*"))
    # `rm *` denies `/bin/rm x`, but `git *` does not allow `./git`.
    targets = (access.target, access.alias) if restricts and access.alias else (access.target,)
    return any(matches(each, target) for each in patterns for target in targets)


def _covers_path(pattern: str, access: Access, restricts: bool, glob: bool) -> bool:
    """A folder covers what it holds. A rule that restricts is read the widest way."""
    outside = bool(_is_absolute(access.target))
    name = pattern.removesuffix("/**").rstrip("/") if restricts else pattern
    if (restricts or glob) and "/" not in name and name.strip(".~"):  # A name, at any depth.
        pattern = f"**/{pattern}"
    elif pattern.rstrip("/") == "." or (glob and outside and pattern.startswith("./")):
        return not outside
    pattern = pattern.removeprefix("./") + "/" * (pattern == "~")
    paths = ["/" if access.target == "." else access.target]  # The workspace is no dotfile.
    # Only then, or `*test*` would match every file of a workspace under /home/test.
    paths += [access.alias] if access.alias and _is_absolute(pattern) else []
    if restricts and (unknown := re.match(r"(\.\.(/|$))+|~/", pattern)):  # Where is not known here.
        if not (outside or unknown[0] == "~/"):
            return False
        pattern = f"**/{pattern[unknown.end() :]}"
    folds = (str, str.lower) if restricts else (str,)  # Many file systems ignore case.
    covers = _glob_covers if glob else functools.partial(_text_covers, restricts)
    return any(covers(fold(pattern), fold(path)) for fold in folds for path in paths)


def _glob_covers(pattern: str, path: str) -> bool:
    names, reached = path.split("/"), {0}
    for part in pattern.rstrip("/").split("/"):
        if part == "**" and reached:
            reached = {*range(min(reached), len(names) + 1)}
        else:
            ahead = ((at, names[at]) for at in reached if at < len(names))
            reached = {at + 1 for at, n in ahead if fnmatchcase(n, part) or matches(part, n)}
    return bool(reached)


def _text_covers(restricts: bool, pattern: str, path: str) -> bool:
    for form in {pattern, pattern.replace("**/", ""), pattern.removeprefix("*/" * restricts)}:
        # Allowing `*.md` does not allow a folder that is named so.
        as_is = form.endswith("*") or (not restricts and "*" in form.rpartition("/")[2])
        if matches(form, path) or matches(form if as_is else form.rstrip("/") + "/*", path + "/"):
            return True
    return False


def may_have(profile: Profile, tool: ToolSpec) -> bool:
    """Whether nothing keeps a tool from an agent, apart from its list of tools."""
    is_barred = any(matches(pattern, tool.name) for pattern in profile.disallowed_tools)
    return not (is_barred or is_denied(profile.rules, tool))
