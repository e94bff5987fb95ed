"""What commands need of the user's environment and home folder. They get nothing else of either."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping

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


def toolchains(home: str, given: Mapping[str, str]) -> Iterator[str]:
    """The places in which programs may be installed. They need not exist."""
    yield from (os.path.join(home, name) for name in _FOLDERS)
    yield from (given[name] for name in _HOMES.split("|") if name in given)
    yield sys.base_prefix  # A virtualenv's Python is a link to it.
    for folder in os.get_exec_path(given):
        yield folder
        above = os.path.dirname(os.path.normpath(folder))
        if any(os.path.exists(os.path.join(above, mark)) for mark in _INSTALLED):
            yield above
