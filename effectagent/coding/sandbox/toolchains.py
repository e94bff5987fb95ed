"""What commands need of the user's environment and home folder. They get nothing else of either."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping

from effectagent.coding.sandbox.policy import Policy
from effectagent.coding.tools.paths import within
from effectagent.domain import Access, Rule
from effectagent.rules import verdict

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


def variables(given: Mapping[str, str], rules: tuple[tuple[Rule, ...], ...]) -> dict[str, str]:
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
