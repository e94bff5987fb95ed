"""Finding people's settings files, and obeying it as one layer."""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from attrs import evolve, frozen

from effectagent.backends.agent_files import every_agent
from effectagent.backends.local.config import claude_folder, opencode_folder
from effectagent.backends.local.project import LocalProject
from effectagent.backends.local.text import Findings, lineage, real
from effectagent.backends.rules.builtin import MUTATING, access_to, followed
from effectagent.coding.hooks.layer import command_hooks
from effectagent.coding.settings.claude import read_claude, read_plugins
from effectagent.coding.settings.opencode import MAIN, read_opencode, refuse_plugins
from effectagent.coding.settings.source import ASKING, Guards, SettingsFile
from effectagent.domain import Access, AgentSpec, Profile, Rule, Source, ToolError, ToolSpec, Warned
from effectagent.kernel import Do, Effect, Interpreter, Layer, around, provide, service
from effectagent.rules import verdict
from effectagent.services import Events, Exit, Profiles, Project, Shell, Tools

FORBIDDEN = "effectagent.forbidden"  # The label for what a slash command forbids its own run.
# Where an organisation puts the settings that its people cannot change.
MANAGED_CLAUDE = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
MANAGED_OPENCODE = (Path("/etc/opencode"), Path("/Library/Application Support/opencode"))
_Reader: TypeAlias = Callable[[SettingsFile, dict[str, object]], None]
_Folder: TypeAlias = str | os.PathLike[str]
_OPENCODE = ("opencode.json", "opencode.jsonc")


@frozen
class Settings:
    """What `load_settings` found.

    Attributes:
        layer: Applies the permission rules, the hooks, the instructions and the skills.
        agents: The declared agents, to pass as `subagents`.
        warnings: One line for each thing that was left out. Show them to the user.
    """

    layer: Layer
    agents: tuple[AgentSpec, ...]
    warnings: tuple[str, ...]


def load_settings(
    folder: str | os.PathLike[str], *, trusted: bool = False, ignore_unobeyed: bool = False
) -> Settings:
    """Read the files that a project and its user keep for Claude Code and opencode.

    Args:
        folder: The workspace.
        trusted: Whether the project's own files may allow calls and run hooks. Their `deny` and
            `ask` rules apply either way. Without trust, a call that their hooks would check asks.
        ignore_unobeyed: Go on without the guards that cannot be obeyed, and only warn of them.

    Raises:
        ValueError: A file may hold a guard that cannot be obeyed. The message names it.
    """
    findings = Findings()
    guards = read_guards(folder, lambda _: trusted, findings)
    if findings.refusals and not ignore_unobeyed:
        raise ValueError("\n".join([*findings.refusals, "Mend it, or pass ignore_unobeyed=True."]))
    loaded = every_agent(folder, trusted, findings, lenient=ignore_unobeyed)
    warnings = (*findings.refusals, *findings.warnings, *map(str, loaded.warnings))
    layer = obeying(guards, real(folder), ignore_unobeyed)
    if guards.wants_sandbox:
        from effectagent.coding.sandbox.layer import sandbox

        layer = Interpreter(layer, sandbox())
    return Settings(layer, loaded.agents, warnings)


def obeying(guards: Guards, folder: Path, ignore_unobeyed: bool) -> Layer:
    hooks = [hook for hook in guards.hooks if hook.managed or not guards.hooks_off]
    hooks = [hook for hook in hooks if hook.trusted or not ignore_unobeyed]
    start = "export " + shlex.join(f"{name}={value}" for name, value in guards.env.items())

    def exporting(inner: Shell, command: str, timeout: float) -> Effect[Exit, ToolError]:
        return inner.run(f"{start}; {command}", timeout)

    return Interpreter(
        provide(Project).value(LocalProject(folder, thorough=True)),
        _ruling(guards),
        _naming_writers(),
        *[around(Shell.run)(exporting)] * bool(guards.env),
        command_hooks(hooks, str(folder), guards.env),
    )


def _ruling(guards: Guards) -> Layer:
    """Put the files' rules in the main agent's profile, which its subagents inherit."""
    granted, limits = followed(guards.granted), tuple(map(followed, guards.limits))
    granted = (*[ASKING] * guards.sandbox_asks, *granted)

    @around(Profiles.resolve)
    def ruling(inner: Profiles, spec: AgentSpec, above: Profile, *, child: bool) -> Effect[Profile]:
        name = spec.name
        if len(above.rules) == 1:  # It is the caller's. Any other has them already.
            name, own = MAIN, above.rules[0]
            first = (*(rule for rule in granted if rule not in own), *own)
            forbidden = tuple(Rule(*each) for each in json.loads(above.labels.get(FORBIDDEN, "[]")))
            above = evolve(above, rules=(first, *limits, *filter(None, [forbidden])))
        if its_own := guards.by_agent.get(name):
            above = evolve(above, rules=(*above.rules, followed(its_own)))
        return inner.resolve(spec, above, child=child)

    return ruling


def _naming_writers() -> Layer:
    """Whoever denies `edit` means that no file changes, but MCP tools are not covered by that."""
    warned: set[str] = set()

    @around(Tools.offer)
    def naming(inner: Tools, profile: Profile) -> Do[tuple[ToolSpec, ...]]:
        offered = yield from inner.offer(profile)
        if verdict(rules := profile.rules, access_to("edit", "\0")) == "deny":
            new = (each.name for each in offered if each.family == MUTATING)
            free = (n for n in new if verdict(rules, Access(n, family=MUTATING)) == "allow")
            if names := [name for name in free if name not in warned]:
                warned.update(names)
                problem = "edit is denied, but MCP tools that are not marked read-only may still "
                problem += f"change files, unless you pass --deny {MUTATING}: {', '.join(names)}"
                yield from service(Events).emit(Warned(Source(), problem))
        return offered

    return naming


def read_guards(folder: _Folder, agreed: Callable[[object], bool], findings: Findings) -> Guards:
    """Read every settings file. `agreed` is asked about each thing that needs trust."""
    guards, seen, workspace = Guards(), set(), real(folder)
    for read, path, project, within in _files(workspace):
        if os.path.lexists(path) and real(path) not in seen:
            seen.add(real(path))
            managed = any(top in path.parents for top in MANAGED_CLAUDE)
            needed = agreed if within else None
            source = SettingsFile(path, project, workspace, needed, guards, findings, managed)
            read(source, source.table(within))
            source.finish()
    read_plugins(guards)
    for top in (opencode_folder(), *(level / ".opencode" for level in lineage(workspace))):
        refuse_plugins(top, findings)
    return guards


def _files(workspace: Path) -> Iterator[tuple[_Reader, Path, Path, Path | None]]:
    """The user's come first, so that they stay the user's when the workspace is their home.

    The organisation's come last, so that they have the last word.
    """
    yield read_claude, claude_folder() / "settings.json", workspace, None
    for path in (top / n for top in (opencode_folder(), *MANAGED_OPENCODE) for n in _OPENCODE):
        yield read_opencode, path, workspace, None
    if named := os.environ.get("OPENCODE_CONFIG"):
        yield read_opencode, Path(os.path.expanduser(named)), workspace, None
    levels = lineage(workspace)
    for level in levels:
        for name in ("settings.json", "settings.local.json"):
            yield read_claude, level / ".claude" / name, level, levels[0]
        for path in (top / name for top in (level, level / ".opencode") for name in _OPENCODE):
            yield read_opencode, path, level, levels[0]
    for top in MANAGED_CLAUDE:
        for path in (top / "managed-settings.json", *sorted(top.glob("managed-settings.d/*.json"))):
            yield read_claude, path, workspace, None
