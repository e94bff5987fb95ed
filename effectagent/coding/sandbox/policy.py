"""What a confined command may do with a path, and which variables it gets.

Of the user's environment and home folder it gets only what toolchains need, and what a rule names.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cached_property

from attrs import evolve, frozen

from effectagent.coding.tools.paths import KEYS, Rules, accesses, is_guarded, on_paths, within
from effectagent.domain import Access, Rule
from effectagent.rules import choices, verdict
from effectagent.services import Location

_GIT = re.compile(r"(^|/)\.git(?=/|$)")
_HOMES = (
    "VIRTUAL_ENV|CONDA_PREFIX|PYENV_ROOT|NVM_DIR|VOLTA_HOME|PNPM_HOME|RUSTUP_HOME|GOROOT|GOMODCACHE"
    "|JAVA_HOME|ANDROID_HOME|DOTNET_ROOT|GEM_HOME|RBENV_ROOT|ASDF_DATA_DIR|CUDA_HOME"
)
_VARIABLES = re.compile(
    f"{_HOMES}|PATH|HOME|USER|LOGNAME|SHELL|TERM|NO_COLOR|CI|TZ|LANG|LANGUAGE|LC_[A-Z]+"
    "|XDG_(CACHE|CONFIG|DATA)_HOME|EDITOR|VISUAL|GIT_(SEQUENCE_)?EDITOR"
    "|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL|DATE)|CONDA_DEFAULT_ENV|PYENV_VERSION"
    "|PYTHON(PATH|HOME|UTF8|UNBUFFERED|HASHSEED|DONTWRITEBYTECODE)|UV_(PYTHON|PROJECT_ENVIRONMENT)"
    "|NODE_(PATH|ENV|OPTIONS|EXTRA_CA_CERTS)|CARGO_HOME|RUSTUP_TOOLCHAIN|GO(PATH|FLAGS|PROXY)"
    "|GEM_PATH|CLASSPATH|CC|CXX|(C|CPP|CXX|LD|RUST)FLAGS|CPATH|(LD_)?LIBRARY_PATH|PKG_CONFIG_PATH"
    "|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|(PIP|UV)_INDEX_URL|(?i:(https?|all|no)_proxy)"
)
_LOGIN = re.compile(r"://[^/\s]*@")
# Programs and packages, without the settings beside them, which is where logins are kept.
_FOLDERS = (
    *(".local/bin", ".local/lib", ".local/include", ".local/pipx", ".local/share/pipx", "bin"),
    *(".pyenv", ".local/share/uv/python", ".local/share/uv/tools", ".conda/envs", ".virtualenvs"),
    *(".local/share/virtualenvs", ".cache/pypoetry/virtualenvs", ".local/share/pypoetry/venv"),
    *(".cache/pre-commit", ".cache/ms-playwright", ".cache/node/corepack", ".nvm", ".volta"),
    *(".local/share/fnm", ".local/share/pnpm", ".bun", ".deno", ".rustup", ".cargo/bin"),
    *(".cargo/registry", ".cargo/git", "go/bin", "go/pkg", ".sdkman", ".m2/repository"),
    *(".gradle/caches", ".gradle/wrapper", ".dotnet", ".nuget/packages", ".rbenv", ".rvm"),
    *(".gem/ruby", ".local/share/gem/ruby", ".ghcup", ".opam", ".asdf", ".tool-versions"),
    *(".local/share/mise", ".nix-profile", ".claude/skills", ".claude/plugins", ".agents/skills"),
    *(".config/effectagent/skills", ".config/opencode/skill", ".config/opencode/skills"),
)
# A folder that holds one of these beside its `bin` is an installation, and no project.
_INSTALLED = ("pyvenv.cfg", "conda-meta", "libexec", "lib/node_modules", "pkg/tool", "jmods")


class Reach(IntEnum):
    HIDDEN = 0
    READ = 1
    WRITE = 2


@frozen(slots=False)
class Policy:
    rules: tuple[tuple[Rule, ...], ...]
    workspace: str
    home: str
    toolchains: tuple[str, ...] = ()  # These stay visible, though they lie in the home folder.
    enclosing: tuple[str, ...] = ()  # So do the repositories that the workspace is a part of.

    def reach(self, path: str, *, folder: bool) -> Reach:
        """A running command cannot ask, so whatever a rule would ask about is out of its reach."""
        at = Location(path, path, "folder" if folder else "file", self.workspace, self.home)
        unwritable = Reach.READ
        for access in accesses("read", at):
            action = verdict(self.rules, access)
            if access.guard == "outside" and action == "ask":
                shown = any(within(each, path) for each in (*self.toolchains, *self.enclosing))
                private = self.home != "/" and within(self.home, path) and not shown
                unwritable = Reach.HIDDEN if private else Reach.READ
            elif action != "allow" and not (folder and access.guard == "secret"):  # A virtualenv.
                return Reach.HIDDEN
        inside = within(self.workspace, path)
        if is_guarded(_GIT.sub("", inside or path)):  # Git itself must write most of its folder.
            return unwritable
        for access in accesses("write", at):
            free = inside or access.guard not in ("", "outside")
            if verdict(self.rules, evolve(access, default="allow") if free else access) != "allow":
                return unwritable
        return Reach.WRITE

    @cached_property
    def places(self) -> frozenset[str]:
        """The paths that may differ from their folder, whatever the rules say."""
        return frozenset((self.workspace, self.home, *self.toolchains, *self.enclosing))

    def starts(self, rules: Rules) -> Iterator[str]:
        """Where each of these rules starts, if it names a path outside the workspace."""
        for rule, pattern in on_paths(rules):
            if choices(pattern) != (pattern,):  # What its braces stand for comes too.
                continue
            if rule.glob:  # There one slash is the workspace, and two are the root.
                pattern = pattern.removeprefix("/")
            if wild := re.search(r"[*?{[]", pattern):
                pattern = pattern[: pattern.rfind("/", 0, wild.start()) + 1]
            if pattern.partition("/")[0] == "~":
                pattern = self.home + pattern[1:]
            if pattern.startswith(("/", "../")):
                yield "/" + os.path.normpath(os.path.join(self.workspace, pattern)).lstrip("/")

    def keys(self) -> set[str]:
        """The keys in the home folder, but for those that the caller names in an `allow` rule."""
        named = self.starts([[rule for rule in self.rules[0] if rule.action == "allow"]])
        return {os.path.join(self.home, name) for name in KEYS}.difference(named)


def variables(given: Mapping[str, str], rules: Rules) -> dict[str, str]:
    """Those that toolchains need, unless they hold a login, and those that an `env` rule allows."""
    named = [[rule for rule in own if rule.tool.lower() == "env"] for own in rules]

    def passes(name: str, value: str) -> bool:
        usual = _VARIABLES.fullmatch(name) and not _LOGIN.search(value)
        return verdict(named, Access("env", name, "allow" if usual else "deny")) == "allow"

    return {name: value for name, value in given.items() if passes(name, value)}


def toolchains(policy: Policy, given: Mapping[str, str], hooks: str) -> tuple[str, ...]:
    """The places in the home folder that hold programs, and nothing more."""
    folders = os.get_exec_path(given)
    above = (os.path.dirname(os.path.normpath(folder)) for folder in folders)
    folders += [up for up in above if any(os.path.exists(f"{up}/{mark}") for mark in _INSTALLED)]
    folders += [given.get(name, "") for name in _HOMES.split("|")]
    folders += [os.path.join(policy.home, name) for name in _FOLDERS]
    # A virtualenv's Python is a link to its base.
    found = forms(*folders, sys.base_prefix, os.path.expanduser(hooks))
    inside = (path for path in found if within(policy.home, path) not in (None, ".", ".local"))
    return tuple(path for path in inside if not within(policy.workspace, path))


def forms(*paths: str) -> list[str]:
    """Those that exist, both as they are written and with their symlinks followed."""
    found = [path for path in paths if os.path.isabs(path) and os.path.exists(path)]
    return sorted({*map(os.path.normpath, found), *map(os.path.realpath, found)})
