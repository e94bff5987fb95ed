"""The paths that no broad rule opens. The file tools ask about them, and the sandbox holds them."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from effectagent.backends.local.config import claude_folder, config_folder, opencode_folder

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


def guarded_places(workspace: str) -> list[str]:
    """What is guarded for this workspace under a name of its own, such as git's `core.hooksPath`.

    The paths are absolute, and need not exist. It runs git.
    """
    import subprocess

    places = [config_folder(), claude_folder(), opencode_folder(), "subagents"]
    places += filter(None, [os.environ.get("OPENCODE_CONFIG")])
    with suppress(OSError, subprocess.SubprocessError):  # With no git, no hook of its runs.
        asked = ["git", "rev-parse", "--git-path", "hooks"]
        told = subprocess.run(asked, cwd=workspace, capture_output=True, timeout=10, check=True)
        places.append(os.fsdecode(told.stdout.rstrip(b"\n")))
    return [os.path.normpath(os.path.join(workspace, place)) for place in places]


def is_guarded(path: str) -> bool:
    """Whether a path is, or lies in, something that is guarded by its name."""
    return _GUARDED.search(f"/{path}") is not None
