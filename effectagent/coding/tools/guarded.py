"""The paths that no broad rule opens. The file tools ask about them, and the sandbox holds them."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from glob import escape, glob

from effectagent.backends.local.config import claude_folder, config_folder, opencode_folder
from effectagent.backends.local.text import lineage, real

# Whoever can write one of these, in any folder, can lift a rule or have code run later.
# Instruction files such as CLAUDE.md grant nothing, so they are not here.
GUARDED = (
    ".agents",
    ".bash_login",
    ".bash_profile",
    ".bashrc",
    ".claude",
    ".claude.json",
    ".config/git",
    ".envrc",
    ".gitconfig",
    ".github/agents",
    ".husky",
    ".mcp.json",
    ".opencode",
    ".profile",
    ".vscode",
    ".zprofile",
    ".zshenv",
    ".zshrc",
    "opencode.json",
    "opencode.jsonc",
)
# The same in a repository's own folder. Commands must write the rest of it, and file tools none.
GIT_FILES = ("commondir", "config", "config.worktree", "hooks")
# What holds keys, in the home folder.
KEYS = (
    ".aws",
    ".azure",
    ".bash_history",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude.json",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/chromium",
    ".config/effectagent/mcp.json",
    ".config/effectagent/oauth",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/google-chrome",
    ".docker/config.json",
    ".env",
    ".gem/credentials",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".local/share/opencode/auth.json",
    ".mozilla",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".ssh",
    ".terraform.d/credentials.tfrc.json",
    ".vault-token",
    ".zsh_history",
)
_GUARDED = re.compile(f"/({'|'.join(map(re.escape, (*GUARDED, '.git')))})(/|$)", re.IGNORECASE)
_KEY = re.compile(f"({'|'.join(map(re.escape, KEYS))})(/|$)", re.IGNORECASE)
_SECRET = re.compile(r"(?is)(\.env)(rc)?([-._~].*)?|.*(\.env)|(id_)(rsa|dsa|ecdsa|ed25519)(_sk)?")
_TEMPLATES = (".example", ".sample", ".template", ".dist")


def guarded_places(workspace: str) -> list[str]:
    """What is guarded for this workspace under a name of its own, such as git's `core.hooksPath`.

    So is whatever a guarded link leads to. The paths are absolute, and need not exist. It runs git.
    """
    import subprocess

    own = [*map(str, (config_folder(), claude_folder(), opencode_folder())), "subagents"]
    own += filter(None, [os.environ.get("OPENCODE_CONFIG")])
    if os.path.lexists(lineage(real(workspace))[0] / ".git"):
        with suppress(OSError, subprocess.SubprocessError):  # With no git, no hook of its runs.
            asked = ["git", "rev-parse", "--git-path", "hooks"]
            told = subprocess.run(asked, cwd=workspace, capture_output=True, timeout=10, check=True)
            own.append(os.fsdecode(told.stdout.rstrip(b"\n")))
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
