"""All that people have set up for Claude Code and opencode, as one layer."""

from __future__ import annotations

import os
from pathlib import Path

from attrs import evolve, frozen

from effectagent.backends.agent_files.loading import every_agent
from effectagent.backends.local.findings import Findings
from effectagent.backends.local.project import LocalProject
from effectagent.backends.local.text import real
from effectagent.backends.rules.coded import followed
from effectagent.backends.rules.plan_mode import MUTATING
from effectagent.coding.hooks.layer import command_hooks
from effectagent.coding.settings import read_guards
from effectagent.coding.settings.source import Guards
from effectagent.core.run.permissions import is_denied, verdict
from effectagent.domain import Access, AgentSpec, Profile, Source, ToolSpec, Warned
from effectagent.kernel import Do, Effect, Interpreter, Layer, around, provide, service
from effectagent.services import Events, Mcp, Profiles, Project, Tools


@frozen
class Settings:
    """What `load_settings` found.

    Attributes:
        layer: Applies the permission rules, the hooks, the instructions and the skills.
        agents: The declared agents, to pass as `subagents`.
        warnings: One line for each guard or file that is not obeyed. Show them to the user.
    """

    layer: Layer
    agents: tuple[AgentSpec, ...]
    warnings: tuple[str, ...]


def load_settings(folder: str | os.PathLike[str], *, trusted: bool = False) -> Settings:
    """Read the files that a project and its user keep for Claude Code and opencode.

    Args:
        folder: The workspace.
        trusted: Whether the project's own files may allow calls and run hooks. Their `deny` and
            `ask` rules apply either way.
    """
    findings = Findings()
    guards = read_guards(folder, lambda _: trusted, findings)
    loaded = every_agent(folder, trusted, findings)
    warnings = (*findings.warnings, *map(str, loaded.warnings), *unconfined(guards))
    return Settings(obeying(guards, real(folder)), loaded.agents, warnings)


def unconfined(guards: Guards) -> list[str]:
    return [f"{path}: it asks for a sandbox: pass --sandbox" for path in guards.wants_sandbox]


def obeying(guards: Guards, folder: Path) -> Layer:
    return Interpreter(
        provide(Project).value(LocalProject(folder, thorough=True)),
        _ruling(guards),
        _naming_writers(),
        command_hooks(() if guards.hooks_off else guards.hooks, str(folder)),
    )


def _ruling(guards: Guards) -> Layer:
    """Put the files' rules in the main agent's profile, which its subagents inherit."""
    granted, limits = followed(guards.granted), tuple(map(followed, guards.limits))

    @around(Profiles.resolve)
    def ruling(inner: Profiles, spec: AgentSpec, above: Profile, *, child: bool) -> Effect[Profile]:
        if len(above.rules) == 1:  # It is the caller's. Any other has them already.
            own = above.rules[0]
            first = (*(rule for rule in granted if rule not in own), *own)
            above = evolve(above, rules=(first, *limits))
        return inner.resolve(spec, above, child=child)

    return ruling


def _naming_writers() -> Layer:
    """Whoever denies `edit` means that no file changes, but MCP tools are not covered by that."""
    warned: set[str] = set()

    @around(Tools.offer)
    def naming(inner: Tools, profile: Profile) -> Do[tuple[ToolSpec, ...]]:
        offered = yield from inner.offer(profile)
        if is_denied(profile.rules, "edit"):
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
