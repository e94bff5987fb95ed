"""All that people have set up for Claude Code and opencode, as one layer."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from effectagent.adapters.agent_files.loading import every_agent
from effectagent.adapters.findings import Findings
from effectagent.adapters.hooks.layer import command_hooks
from effectagent.adapters.project import LocalProject
from effectagent.adapters.settings import read_guards
from effectagent.adapters.settings.source import Guards
from effectagent.adapters.text import real
from effectagent.agent.profiles import Profiles
from effectagent.domain import AgentSpec, Profile
from effectagent.facade.rules import followed
from effectagent.kernel import Call, Do, Effect, Interpreter, Layer, intercept, provide
from effectagent.services import Project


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
        intercept(_ruling(guards), Profiles),
        command_hooks(() if guards.hooks_off else guards.hooks, str(folder)),
    )


def _ruling(guards: Guards) -> Callable[[Call, Effect[Any, Any]], Do[Profile, Any]]:
    """Put the files' rules in the main agent's profile, which its subagents inherit."""
    granted, limits = followed(guards.granted), tuple(map(followed, guards.limits))

    def resolving(call: Call, proceed: Effect[Any, Any]) -> Do[Profile, Any]:
        profile: Profile = yield from proceed
        if len(call.arguments["above"].rules) > 1:  # It has them already, from above.
            return profile
        own, *narrowing = profile.rules
        first = (*(rule for rule in granted if rule not in own), *own)
        return evolve(profile, rules=(first, *limits, *narrowing))

    return resolving
