"""One resolver and one factory for every agent: from code, from a file, or built in."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from attrs import evolve

from effectagent.core.run.permissions import is_denied, matches, verdict
from effectagent.core.run.replies import result_id
from effectagent.domain import (
    Access,
    AgentSpec,
    Custom,
    Disabled,
    Policy,
    Profile,
    Rule,
    View,
)
from effectagent.domain.agents import DEFAULT_POLICY
from effectagent.domain.log import Configured, Entry
from effectagent.domain.permissions import deny
from effectagent.domain.policy import CompactionSetting
from effectagent.domain.view import OpenCall

TASK = "task"  # The name of the built-in tool that delegates.
GENERAL = AgentSpec("general-purpose", "Takes on any task of several steps.", mode="subagent")
EXPLORE = AgentSpec(
    "explore",
    "Searches and reads files. Changes nothing.",
    "You explore files for another agent. Search and read until you can answer, then report "
    "what you found, briefly, with paths. You cannot change anything.",
    mode="subagent",
    tools=("read", "glob", "grep"),
    permissions=(deny("edit"), deny("bash")),
)
RESERVED = (GENERAL.name, "general")


def resolve_compaction(declared: CompactionSetting, parent: Policy | None = None) -> Policy:
    """Give the compaction in force: what is declared, or else the parent's, or the defaults."""
    if isinstance(declared, Disabled):
        return Policy(None, "declared")
    if isinstance(declared, Custom):
        return Policy(declared.config, "declared")
    if parent is None or parent.source == "defaults":
        return DEFAULT_POLICY
    return Policy(parent.config, "parent")


def roster(declared: Iterable[AgentSpec]) -> Mapping[str, AgentSpec]:
    """Every agent by name. The first of a name wins, and `general-purpose` cannot be replaced."""
    found = dict.fromkeys(RESERVED, GENERAL)
    for spec in (*declared, EXPLORE):
        found.setdefault(spec.name, spec)
    return found


def resolve(spec: AgentSpec, above: Profile, model: str | None, *, child: bool) -> Profile:
    """The profile of `spec` under `above`: its parent's, or the caller's for a primary agent.

    `model` is the declared model, resolved. None keeps the one above.
    """
    model = model or above.model
    same = model == above.model  # A window or a temperature suits only the model it was set for.
    temperature, top_p = (above.temperature, above.top_p) if same else (None, None)
    forbidden = tuple(Rule(tool, "*", "deny") for tool in spec.disallowed_tools)
    unnamed = spec.tools is None and child
    return evolve(
        above,
        name=spec.name,
        prompt=spec.prompt,
        model=model,
        context_window=spec.context_window or (above.context_window if same else None),
        tools=above.pool if spec.tools is None else spec.tools,
        disallowed_tools=spec.disallowed_tools + ((TASK,) if unnamed else ()),
        # What an agent is forbidden, its descendants are forbidden too.
        rules=(*above.rules, spec.permissions + forbidden),
        skills=above.skills if spec.skills is None else spec.skills,
        compaction=resolve_compaction(spec.compaction, above.compaction),
        max_steps=above.max_steps if spec.max_steps is None else spec.max_steps,
        temperature=temperature if spec.temperature is None else spec.temperature,
        top_p=top_p if spec.top_p is None else spec.top_p,
        depth=above.depth + child,
        remote=spec.url is not None,
    )


def is_offered(profile: Profile, tool: str) -> bool:
    # `recall` is how the model reads what was clipped, so no list leaves it out.
    listed = tool == "recall" or (tool == "skill" and bool(profile.skills))
    return (
        (listed or any(matches(pattern, tool) for pattern in profile.tools))
        and not any(matches(pattern, tool) for pattern in profile.disallowed_tools)
        and not is_denied(profile.rules, tool)
    )


def subagents(declared: Iterable[AgentSpec]) -> list[AgentSpec]:
    """Those that the model is told of."""
    specs = {spec.name: spec for spec in roster(declared).values()}
    return [spec for spec in specs.values() if spec.mode != "primary" and not spec.hidden]


def task_access(spec: AgentSpec) -> Access:
    alias = RESERVED[1] if spec is GENERAL else ""
    return Access(TASK, spec.name, "ask" if spec.url else "allow", alias=alias)


def child_id(parent: str, task: str) -> str:
    """A task's id means something only under its parent, so nobody can reach another's child."""
    return task if task.startswith(f"{parent}/") else f"{parent}/{task}"


def task_of(open_call: OpenCall) -> str | None:
    """The id of the task that a call starts or continues."""
    if not (open_call.spec and open_call.spec.delegates):
        return None
    return str(json.loads(open_call.call.arguments).get("task_id") or result_id(open_call.key))


def has_skill(profile: Profile, name: str) -> bool:
    listed = profile.skills is None or any(matches(pattern, name) for pattern in profile.skills)
    return listed and verdict(profile.rules, Access("skill", name)) != "deny"


def configuring(view: View, profile: Profile) -> dict[str, Entry]:
    if view.source.session and profile == view.profile:
        return {}
    return {f"profile{view.length}": Configured(profile)}


def reconfiguring(view: View, profile: Profile) -> dict[str, Entry]:
    """New settings with no new run, so an unfinished one keeps its check and its external tools."""
    kept = evolve(profile, check=view.profile.check, external=view.profile.external)
    return configuring(view, kept)
