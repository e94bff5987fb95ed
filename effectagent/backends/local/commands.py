"""Slash commands: prompts that people keep in Markdown files, and call as `/fix 12`."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

from attrs import field, frozen

from effectagent.backends.local.config import claude_folder, config_folder, opencode_folder
from effectagent.backends.local.project import MAX_SKILLS, SKILL_NOTE, skill_files
from effectagent.backends.local.text import Place, Warn, markdown_files, places, real, shown
from effectagent.domain import Rule, RunError
from effectagent.domain.messages import clean
from effectagent.kernel import Effect, succeed

MAX_COMMANDS = 1000

_FOLDERS = (".claude/commands", ".opencode/command", ".opencode/commands")
_CALL = re.compile(r"\s*/([\w:.-]+)(?:\s+(.*))?", re.DOTALL)
# `$5.00` and `$100` are prices.
_PLACEHOLDER = re.compile(r"\$ARGUMENTS\[(\d{1,2})\]|\$ARGUMENTS|\$(\d)(?!\d|[.,]\d)")
# Where `$0` and `$1` are a program's own: in awk's script, in `dirname "$0"`, or after a backslash.
_PROGRAM = re.compile(
    r"""\b[gmn]?awk(?: +(?:-\S*|\w+=\S*|'.'|"."))* +(?:'[^']*'|"[^"]*")"""
    r"""|\b(?:dirname|basename) "?\$0|\\\$\d"""
)
_SHELL = re.compile(r"(?<!\S)!`[^`\n]+`")
_RUN_THEM = "Where the text above has !`COMMAND`, run that command first and use its output."
_UNUSED = {
    "allowed-tools": "grants nothing: use --allow",
    "hooks": "are not run: move them to .claude/settings.json",
    "model": "is not used: the session's model answers",
}
_KEYS = {"name", "description", "argument-hint", "agent", "subtask", "context", "user-invocable"}
_FORBIDDING = ("disallowed-tools", "disallowed_tools", "disallowedtools")


@frozen
class Command:
    """A prompt with a name. `expand` makes the prompt from whatever was typed after the name."""

    name: str  # Without its slash.
    description: str
    expand: Callable[[str], Effect[str, RunError]] = field(repr=False, eq=False)
    hint: str = ""  # What its arguments are, such as `[issue]`.
    origin: str = ""  # A file's path, or an MCP server's name.
    subagent: str | None = None  # Who is given the prompt, if not the main agent.
    warnings: tuple[str, ...] = ()  # Shown when it is used.
    forbids: tuple[Rule, ...] = ()  # They hold for the run that it starts.
    refusal: str = ""  # Why it may not be used: it has a guard that cannot be obeyed.


def called(text: str) -> tuple[str, str] | None:
    """The name and the arguments, if `text` has the form of a command. A path does not."""
    found = _CALL.fullmatch(text)
    return found and (found[1], (found[2] or "").strip())


def find(commands: Mapping[str, Command], name: str) -> Command | None:
    """A command by its name in any case. `git:commit` is also `commit`, if no other is."""
    folded = {key.lower(): command for key, command in commands.items()}
    short = [command for key, command in folded.items() if key.endswith(f":{name.lower()}")]
    return commands.get(name) or folded.get(name.lower()) or (short[0] if len(short) == 1 else None)


def words_of(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments.replace("\\", "\\\\"))
    except ValueError:  # An apostrophe, as in "don't".
        return arguments.split()


def fill(template: str, arguments: str) -> str:
    """Put the arguments in their places, or at the end if the template has no place for them."""
    theirs = {at for found in _PROGRAM.finditer(template) for at in range(*found.span())}
    ours = [f for f in _PLACEHOLDER.finditer(template) if not (f[2] and f.start() in theirs)]
    # `$1` is the first argument, except in the newer style of Claude Code, which has a `$0`.
    first, words = 0 if any(found[2] == "0" for found in ours) else 1, words_of(arguments)

    def value(found: re.Match[str]) -> str:
        if found[2] and found.start() in theirs:
            return found[0]
        if not (found[1] or found[2]):
            return arguments
        at = int(found[1]) if found[1] else int(found[2]) - first
        return "".join(words[at : at + 1])

    text = _PLACEHOLDER.sub(value, template)
    return text if ours or not arguments else f"{text}\n\n{arguments}"


def discover_commands(folder: str | os.PathLike[str], warn: Warn) -> dict[str, Command]:
    """The project's commands, from `folder` up to its repository's root, and then the user's."""
    found: dict[str, Command] = {}
    own = [top / "commands" for top in (config_folder(), claude_folder(), opencode_folder())]
    tops = places(real(folder), _FOLDERS, [*own, opencode_folder() / "command"])
    for path, top, within in markdown_files(tops, warn):
        if path.stem.lower() == "readme":
            continue
        name = _callable(":".join(path.relative_to(top).with_suffix("").parts))
        if len(found) == MAX_COMMANDS:
            warn(path, f"not read, nor any after it: the limit is {MAX_COMMANDS:,} commands")
            break
        if name in found:
            warn(path, f"not used: {found[name].origin} is also /{name}")
        elif command := _read(name, (path, within), warn):
            found[name] = command
    return found


def skill_commands(folder: Path) -> dict[str, Command]:
    """The skills that a person may call. The nearest of a name wins."""
    files = islice(skill_files(real(folder), True, lambda *_: None), MAX_SKILLS)
    found = [_read(place[0].parent.name, place, lambda *_: None, skill=True) for place in files]
    return {each.name: each for each in reversed(found) if each}


def _callable(name: str) -> str:
    return re.sub(r"[^\w:.-]+", "-", clean(name))


def _read(name: str, place: Place, warn: Warn, skill: bool = False) -> Command | None:
    from effectagent.backends.local.front_matter import read_document

    if not (document := read_document(place, warn, {*_KEYS, *_UNUSED, *_FORBIDDING})):
        return None
    origin, body, words = shown(place[0]), document.body, document.words
    if not body:
        warn(place[0], "not read: it has no prompt")
        return None
    if skill:
        if words.get("user-invocable", "").lower() in ("false", "no", "off"):
            return None
        name = _callable(words.get("name") or name)
        body += SKILL_NOTE.format(Path(origin).parent)
    warnings = [f"{origin}: its {key} {why}" for key, why in _UNUSED.items() if words.get(key)]
    if _SHELL.search(body):  # The model's calls go through the permission rules, and ours do not.
        warnings.append(f"{origin}: its !`commands` are left for the model to run")
        body += f"\n\n{_RUN_THEM}"
    forbids, problem = list[Rule](), ""
    for found in (each for each in document.fields if each.key.lower() in _FORBIDDING):
        from effectagent.backends.agent_files.restrictions import forbidden

        try:
            forbids += forbidden(found.words if found.problem else found.value or [])
        except ValueError as error:
            problem = problem or f"its {found.key} is not obeyed: {error}"
    if "pretooluse" in words.get("hooks", "").lower():
        problem = f"its hooks {_UNUSED['hooks']}"
    return Command(
        name,
        document.summary[:200],
        lambda arguments: succeed(fill(body, arguments)),
        words.get("argument-hint", ""),
        origin,
        _subagent(words),
        tuple(warnings),
        tuple(forbids),
        problem and f"{origin}: {problem}",
    )


def _subagent(words: Mapping[str, str]) -> str | None:
    """`build` is opencode's main agent, and `plan` the one that may change nothing."""
    agent = words.get("agent", "")
    if agent and agent != "build":
        return "explore" if agent.lower() in ("plan", "explore") else agent
    apart = words.get("subtask", "").lower() == "true" or words.get("context") == "fork"
    return "general-purpose" if apart else None
