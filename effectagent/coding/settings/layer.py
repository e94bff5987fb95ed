"""All that people have set up for Claude Code and opencode, as one layer."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from attrs import evolve, frozen

from effectagent.backends.agent_files.loading import every_agent
from effectagent.backends.local.findings import Findings
from effectagent.backends.local.project import LocalProject
from effectagent.backends.local.text import real
from effectagent.backends.rules.builtin import MUTATING, access_to
from effectagent.backends.rules.coded import followed
from effectagent.coding.hooks import command_hooks
from effectagent.coding.settings import read_guards
from effectagent.coding.settings.opencode import MAIN
from effectagent.coding.settings.source import ASKING, Guards
from effectagent.domain import Access, AgentSpec, Profile, Rule, Source, ToolError, ToolSpec, Warned
from effectagent.kernel import Do, Effect, Interpreter, Layer, around, provide, service
from effectagent.rules import verdict
from effectagent.services import Events, Exit, Mcp, Profiles, Project, Shell, Tools

FORBIDDEN = "effectagent.forbidden"  # The label for what a slash command forbids its own run.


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
            `ask` rules apply either way.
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
    layer = obeying(guards, real(folder))
    if guards.wants_sandbox:
        from effectagent.coding.sandbox.layer import sandbox

        layer = Interpreter(layer, sandbox())
    return Settings(layer, loaded.agents, warnings)


def obeying(guards: Guards, folder: Path) -> Layer:
    hooks = [hook for hook in guards.hooks if hook.managed or not guards.hooks_off]
    return Interpreter(
        provide(Project).value(LocalProject(folder, thorough=True)),
        _ruling(guards),
        _naming_writers(),
        *([_exporting(guards.env)] if guards.env else []),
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


def _exporting(env: Mapping[str, str]) -> Layer:
    start = "export " + shlex.join(f"{name}={value}" for name, value in env.items())

    @around(Shell.run)
    def exporting(inner: Shell, command: str, timeout: float) -> Effect[Exit, ToolError]:
        return inner.run(f"{start}; {command}", timeout)

    return exporting


def _naming_writers() -> Layer:
    """Whoever denies `edit` means that no file changes, but MCP tools are not covered by that."""
    warned: set[str] = set()

    @around(Tools.offer)
    def naming(inner: Tools, profile: Profile) -> Do[tuple[ToolSpec, ...]]:
        offered = yield from inner.offer(profile)
        if verdict(profile.rules, access_to("edit", "\0")) == "deny":
            served = yield from service(Mcp).tools()
            names = [
                spec.name
                for spec in offered
                if spec.name in served and not spec.read_only and spec.name not in warned
                if verdict(profile.rules, Access(spec.name, family=MUTATING)) == "allow"
            ]
            if names:
                warned.update(names)
                problem = (
                    f"edit is denied, but MCP tools that are not marked read-only may still change "
                    f"files, unless you pass --deny {MUTATING}: {', '.join(names)}"
                )
                yield from service(Events).emit(Warned(Source(), problem))
        return offered

    return naming
