"""What touching a path amounts to, for the permission rules.

No broad rule opens a guarded path or a key. The file tools ask, and the sandbox holds them.
"""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from glob import escape, glob
from typing import TypeAlias

from attrs import evolve

from effectagent.backends.local.config import claude_folder, config_folder, opencode_folder
from effectagent.backends.local.text import lineage, real
from effectagent.backends.rules.builtin import FAMILIES, PATH_GUARDS, PATH_TOOLS
from effectagent.coding import git
from effectagent.domain import Access, Rule, ToolError
from effectagent.kernel import Do, blocking, effect, service
from effectagent.rules import choices, matches, verdict
from effectagent.services import Files, Location, ToolContext

Rules: TypeAlias = Sequence[Sequence[Rule]]
# Whoever can write one of these can lift a rule or have code run later. Instruction files such as
# CLAUDE.md grant nothing, so they are not here.
IN_PROJECT = (
    *(".agents", ".claude", ".mcp.json", ".opencode", "opencode.json", "opencode.jsonc"),  # Agents.
    *(".envrc", ".husky", ".vscode"),
)
AT_HOME = (
    *(".bash_login", ".bash_profile", ".bashrc", ".profile", ".zprofile", ".zshenv", ".zshrc"),
    *(".claude.json", ".config/git", ".gitconfig"),
)
GUARDED = (*IN_PROJECT, *AT_HOME, ".github/agents")  # Each is guarded in any folder.
# The same in a repository's own folder. Commands must write the rest of it, and file tools none.
GIT_FILES = ("commondir", "config", "config.worktree", "hooks")
KEYS = (  # What holds them, in the home folder.
    *(".env", ".gnupg", ".local/share/keyrings", ".netrc", ".password-store", ".pgpass", ".ssh"),
    *(".aws", ".azure", ".config/gcloud", ".docker/config.json", ".kube", ".vault-token"),
    *(".terraform.d/credentials.tfrc.json", ".cache/huggingface/token", ".gem/credentials"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".npmrc", ".pypirc"),
    *(".config/gh", ".config/git/credentials", ".git-credentials"),
    *(".claude.json", ".claude/.credentials.json", ".codex/auth.json"),
    *(".config/effectagent/mcp.json", ".config/effectagent/oauth"),
    ".local/share/opencode/auth.json",
    *(".bash_history", ".zsh_history", ".config/chromium", ".config/google-chrome", ".mozilla"),
)
_GUARDED = re.compile(f"/({'|'.join(map(re.escape, (*GUARDED, '.git')))})(/|$)", re.IGNORECASE)
_KEY = re.compile(f"({'|'.join(map(re.escape, KEYS))})(/|$)", re.IGNORECASE)
_SECRET = re.compile(r"(?is)(\.env)(rc)?([-._~].*)?|.*(\.env)|(id_)(rsa|dsa|ecdsa|ed25519)(_sk)?")
_TEMPLATES = (".example", ".sample", ".template", ".dist")


def guarded_places(workspace: str) -> list[str]:
    """What is guarded for this workspace under a name of its own, such as git's `core.hooksPath`.

    So is whatever a guarded link leads to. The paths are absolute, and need not exist. It runs git.
    """
    own = [*map(str, (config_folder(), claude_folder(), opencode_folder())), "subagents"]
    own += filter(None, [os.environ.get("OPENCODE_CONFIG")])
    if os.path.lexists(lineage(real(workspace))[0] / ".git"):
        own += filter(None, [git.ask(workspace, "rev-parse", "--git-path", "hooks")])
    places = [os.path.normpath(os.path.join(workspace, place)) for place in own]
    tops = [*places, *(os.path.join(workspace, name) for name in GUARDED)]
    paths = (path for top in tops for path in (top, *glob(f"{escape(top)}/*")))
    places += [path for path in paths if os.path.islink(path)]
    found = dict.fromkeys(each for place in places for each in (place, os.path.realpath(place)))
    return [place for place in found if not workspace.startswith(f"{place.rstrip('/')}/")]


def is_guarded(path: str) -> str:
    """The guarded name that a path has or lies in, if any."""
    return found[1] if (found := _GUARDED.search(f"/{path}")) else ""


def is_secret(path: str, at_home: str | None) -> str:
    """The part of a path that shows it to hold keys, if any. `at_home` is the path below home."""
    name = path.rpartition("/")[2]
    if (found := _SECRET.fullmatch(name)) and not name.lower().endswith(_TEMPLATES):
        return found[1] or found[4] or found[5]
    return found[1] if at_home and (found := _KEY.match(at_home)) else ""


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
        is_real = path == at.path
        inside, at_home = within(at.workspace, path), within(at.home, path)
        alias = f"~/{at_home}" if at_home and not inside else path
        asks = is_real and family == "edit"
        plain = Access(tool, inside or path, "ask" if asks else "allow", family, alias=alias)
        found.append(plain)
        if family == "read" != tool:  # So that allowing a search lifts no rule on reading.
            found.append(Access("read", plain.target, alias=alias, family=family))
        if is_real and not inside:
            found.append(evolve(plain, default="ask", guard="outside", lifted_by=r"^(/|~/|.:/)"))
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


def may_quote(at: Location, context: ToolContext) -> bool:
    """Whether an error about a call that was allowed may show what `read` would show of `at`."""
    verdicts = {(verdict(context.view.profile.rules, a), a.guard) for a in accesses("read", at)}
    return all(each[0] == "allow" or each == ("ask", "outside") for each in verdicts)


def on_paths(rules: Rules) -> list[tuple[Rule, str]]:
    """The rules that tell one path from another, each with every pattern that it stands for."""
    named = (r for own in rules for r in own if any(matches(r.tool.lower(), t) for t in PATH_TOOLS))
    spelt = ((r, {r.pattern, *(choices(r.pattern) or "*")}) for r in named if r.pattern != "*")
    return [(rule, pattern) for rule, patterns in spelt for pattern in patterns]


def restrictions(rules: Rules, *tools: str) -> list[Rule]:
    limits = (rule for own in rules for rule in own if rule.action != "allow")
    return [rule for rule in limits if any(matches(rule.tool.lower(), name) for name in tools)]


def on_some_paths(rules: Rules, tool: str) -> list[Rule]:
    """The rules that single out paths which this tool may not touch."""
    limits = restrictions(rules, tool, FAMILIES[tool], *PATH_GUARDS)
    return [rule for rule in limits if rule.pattern != "*" or rule.tool in PATH_GUARDS]


def hints(rules: Rules) -> list[str]:
    """Whatever path a rule singles out has one of these in it, when it is put in lower case."""
    parts = (re.split(r"\[.*\]|[*?/ ]", pattern.lower()) for _, pattern in on_paths(rules))
    runs = (max((run for run in each if run.strip(".~")), key=len, default="") for each in parts)
    keys = (".env", "id_", *KEYS) if any(r.tool == "secret" for own in rules for r in own) else ()
    return sorted({*runs, *keys})


def hinted(rules: Rules, *more: str) -> Callable[[str], object]:
    """A quick test for `hints`. Judging a path is a hundred times slower."""
    return re.compile("|".join(["(?!)", *map(re.escape, (*hints(rules), *more))])).search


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
