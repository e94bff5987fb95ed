"""Everyday git in the sandbox. It works whole, or is refused before it changes anything."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from effectagent.coding.git import PROGRAM, ask, parted
from effectagent.coding.tools.paths import within

MOUNT = "/dev/sandbox"  # No rule replaces /dev, so a mount point can always be made there.
# The rest of the user's settings may hold tokens, or call for keys and programs that are hidden.
_SETTINGS = re.compile(
    r"user\.(name|email)|core\.(autocrlf|eol|hookspath|excludesfile)|init\.defaultbranch"
    r"|merge\.(ff|conflictstyle)|(pull|rebase|safe|filter)\..*"
)
# What `git init` and `git clone` leave in a repository's config. None of it runs code.
_INERT = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks)"
    r"|user\.(name|email)|(branch|extensions)\..*|(remote|submodule)\..*\.(url|fetch|active)"
)
# Git goes on when it cannot write a file, so this stands before it on PATH. It is no guard.
_FRONT = r"""
all=("$@") start=() words=() revs=() paths=()
while [[ $1 == -* ]]; do [[ $1 == -[cC] ]] && start+=("$1") && shift; start+=("$1"); shift; done
case $1 in
  checkout|switch|restore|reset|stash|merge|pull|rebase|cherry-pick|revert|branch) ;;
  clean) exec "$git" "${start[@]}" clean "${kept[@]}" "${@:2}" ;;
  *) exec "$git" "${all[@]}" ;;
esac
ask() { "$git" "${start[@]}" "$@" 2>/dev/null </dev/null; }
commit() { ask rev-parse -q --verify "$1^{commit}"; }
differing() { ask diff -z --name-only --no-renames --no-relative "$@" -- "${paths[@]}"; }
refuse() {
  echo "Nothing was changed: git $1 would have to change $2, which the sandbox protects." >&2
  exit 1
}
for word in "${@:2}"; do
  [[ $word == - ]] && word='@{-1}'
  [[ $word == -* ]] && continue
  words+=("$word")
  if rev=$(commit "$word" || commit "origin/$word"); then revs+=("$rev")
  elif [[ $(ask ls-files -co -- "$word") ]]; then paths+=("$word"); fi
done
config=$(ask rev-parse --path-format=absolute --git-path config)
if [[ -e $config && ! -w $config ]]; then
  all=(-c branch.autoSetupMerge=false "${all[@]}")
  case "$* " in
    checkout*\ -t\ *|switch*\ -t\ *|*\ --track[\ =]*) refuse "$1" .git/config ;;
    branch\ -[mM]\ *)  # Git fails after it has renamed a branch, even one that has no settings.
      [[ ${words[1]} ]] && old=$words || old=$(ask branch --show-current)
      [[ $(ask config --local -l) == *"branch.$old."* ]] && refuse "$1" .git/config
      said=$(LC_ALL=C "$git" "${all[@]}" 2>&1) || [[ $said == *"Branch is renamed, but upd"* ]] ||
        { echo "$said" >&2; exit 128; }
      exit 0 ;;
  esac
fi
rewritten() {
  case "$* " in
    branch*|stash\ list*|stash\ show*|stash\ drop*|stash\ clear*|*\ --abort\ *) ;;
    stash\ pop*|stash\ apply*) differing "${revs:-stash}^" "${revs:-stash}" ;;
    stash*) differing HEAD
      [[ "$* " =~ \ (-[a-z]*u|--include-untracked) ]] &&
        ask ls-files -zo --exclude-standard --full-name -- "${paths[@]:-:/}" ;;
    cherry-pick*|revert*) for rev in "${revs[@]}"; do differing "$rev^" "$rev"; done ;;
    rebase*) ask log -z --format= --name-only --no-renames "HEAD...${revs:-@{u\}}" ;;
    merge*) differing "HEAD...${revs:-@{u\}}" ;;
    pull*) ask fetch -q "${words[@]}"; differing HEAD...FETCH_HEAD ;;
    *\ --hard\ *|*\ -f\ *|*\ --force\ *) differing "${revs:-HEAD}" ;;
    reset*|restore\ --staged*) ;;
    *) if [[ $paths ]]; then differing "${revs[@]:0:1}"; else differing HEAD "${revs:-HEAD}"; fi ;;
  esac
}
top=$(ask rev-parse --show-toplevel)
while IFS= read -rd '' name; do
  path=$top/$name
  until [[ -e $path || -L $path || ! $path ]]; do path=${path%/*}; done
  [[ ! -w $path && $(find "$path" -maxdepth 0 ! -type l -perm -u+w) ]] && refuse "$1" "$name"
done < <(rewritten "$@")
exec "$git" "${all[@]}"
"""


def user_settings(workspace: str) -> list[tuple[str, str]]:
    listed = ask(workspace, "config", "--global", "--includes", "-zl")
    pairs = ((row if "\n" in row else f"{row}\ntrue").split("\n", 1) for row in parted(listed))
    return [(key, value) for key, value in pairs if _SETTINGS.fullmatch(key)]


def is_inert(path: str) -> bool:
    """Whether a new repository's config, or its folder of hooks, is only what git itself makes."""
    if os.path.isdir(path):
        return all(name.endswith(".sample") for name in os.listdir(path))
    return all(map(_INERT.fullmatch, parted(ask("/", "config", "-f", path, "--name-only", "-zl"))))


def furnish(folder: Path, bash: str, settings: list[tuple[str, str]], ignored: list[str]) -> None:
    """Fill the folder that a command sees as `MOUNT`."""
    patterns = ["/" + re.sub(r"([^\w/])", r"\\\1", name) for name in ignored]
    kept = shlex.join(f"--exclude={pattern}" for pattern in patterns)  # Even from `clean -x`.
    front = f"#!{bash}\ngit={shlex.quote(PROGRAM or '')} kept=({kept}){_FRONT}"
    usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    ignores = "".join(f"{pattern}\n" for pattern in patterns)
    with suppress(OSError):
        theirs = Path(os.path.expanduser(dict(settings).get("core.excludesfile", usual)))
        ignores += os.fsdecode(theirs.read_bytes())
    own = [("include.path", "/etc/gitconfig"), *settings, ("core.excludesfile", f"{MOUNT}/ignore")]
    config = "".join(_setting(*pair) for pair in own)
    for name, text in {"git": front, "ignore": ignores, "config": config}.items():
        (folder / name).write_bytes(os.fsencode(text))
    (folder / "git").chmod(0o700)


def _setting(*pair: str) -> str:
    key, value = (re.sub(r'(["\\])', r"\\\1", text).replace("\n", r"\n") for text in pair)
    section, *inner, name = key.split(".")
    below = f' "{".".join(inner)}"' if inner else ""
    return f'[{section}{below}] {name}="{value}"\n'


def storage(git: str) -> str:
    """The folder with the objects of a `.git`, which may be a file that says where they are."""
    if os.path.isfile(git):
        named = Path(git).read_text(errors="replace").removeprefix("gitdir: ").strip("\n\0")
        git = os.path.realpath(os.path.join(os.path.dirname(git), named))
    return os.path.dirname(os.path.dirname(git)) if git.split("/")[-2] == "worktrees" else git


def enclosing(workspace: str, home: str) -> Iterator[str]:
    """The repositories that the workspace is a part of: those above it, and a worktree's own."""
    for folder in (Path(workspace), *Path(workspace).parents):
        if within(str(folder), home):
            return
        if (git := folder / ".git").exists():
            yield str(folder)
        # A command may have written a `.git` that leads anywhere, so that place must lead back.
        for link in Path(kept := storage(str(git))).glob("worktrees/*/gitdir"):
            theirs = link.is_file() and not within(workspace, os.path.realpath(link))
            if theirs and link.read_bytes().strip() == bytes(git):
                yield kept
