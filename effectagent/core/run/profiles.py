"""One resolver and one factory for every agent: from code, from a file, or built in."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import Factory, evolve, frozen

from effectagent.core.run.permissions import is_denied, matches, verdict
from effectagent.domain import (
    Access,
    AgentSpec,
    Custom,
    Disabled,
    ModelError,
    Policy,
    Profile,
    Rule,
    Source,
    ToolSpec,
    View,
    Warned,
)
from effectagent.domain.agents import DEFAULT_POLICY
from effectagent.domain.log import Configured, Entry
from effectagent.domain.policy import CompactionSetting
from effectagent.kernel import Do, catch, effect
from effectagent.services import Catalog, Events, Model


def resolve_compaction(declared: CompactionSetting, parent: Policy | None = None) -> Policy:
    """Give the compaction in force: what is declared, or else the parent's, or the defaults."""
    if isinstance(declared, Disabled):
        return Policy(None, "declared")
    if isinstance(declared, Custom):
        return Policy(declared.config, "declared")
    if parent is None or parent.source == "defaults":
        return DEFAULT_POLICY
    return Policy(parent.config, "parent")


def resolve(spec: AgentSpec, above: Profile, model: str | None, *, child: bool) -> Profile:
    """The profile of `spec` under `above`: its parent's, or the caller's for a primary agent.

    `model` is the declared model, resolved. None keeps the one above.
    """
    model = model or above.model
    same = model == above.model  # A window or a temperature suits only the model it was set for.
    temperature, top_p = (above.temperature, above.top_p) if same else (None, None)
    forbidden = tuple(Rule(tool, "*", "deny") for tool in spec.disallowed_tools)
    return evolve(
        above,
        name=spec.name,
        prompt=spec.prompt,
        model=model,
        context_window=spec.context_window or (above.context_window if same else None),
        tools=above.pool if spec.tools is None else spec.tools,
        disallowed_tools=spec.disallowed_tools,
        # What an agent is forbidden, its descendants are forbidden too.
        rules=(*above.rules, spec.permissions + forbidden),
        skills=above.skills if spec.skills is None else spec.skills,
        compaction=resolve_compaction(spec.compaction, above.compaction),
        max_steps=above.max_steps if spec.max_steps is None else spec.max_steps,
        temperature=temperature if spec.temperature is None else spec.temperature,
        top_p=top_p if spec.top_p is None else spec.top_p,
        effort=spec.effort or above.effort,
        depth=above.depth + child,
        remote=spec.url is not None,
    )


def is_offered(profile: Profile, tool: ToolSpec, *, unlisted: bool = False) -> bool:
    """Whether an agent may have a tool. With `unlisted`, its list of tools need not name it."""
    return (
        (unlisted or any(matches(pattern, tool.name) for pattern in profile.tools))
        and not any(matches(pattern, tool.name) for pattern in profile.disallowed_tools)
        and not is_denied(profile.rules, tool)
    )


def has_skill(profile: Profile, name: str) -> bool:
    """Say whether an agent may load the skill of this name."""
    listed = profile.skills is None or any(matches(pattern, name) for pattern in profile.skills)
    return listed and verdict(profile.rules, Access("skill", name)) != "deny"


def configuring(view: View, profile: Profile) -> dict[str, Entry]:
    """Give the entry that makes `profile` the session's, unless it is that already."""
    if view.source.session and profile == view.profile:
        return {}
    return {f"profile{view.length}": Configured(profile)}


def reconfiguring(view: View, profile: Profile) -> dict[str, Entry]:
    """New settings with no new run, so an unfinished one keeps its check and its external tools."""
    kept = evolve(profile, check=view.profile.check, external=view.profile.external)
    return configuring(view, kept)


@frozen
class Resolver:
    catalog: Catalog
    model: Model
    events: Events
    _warned: set[str] = Factory(set)

    @effect
    def resolve(self, spec: AgentSpec, above: Profile, *, child: bool) -> Do[Profile]:
        setting = spec.compaction
        if isinstance(setting, Custom) and setting.config.model:
            summariser = yield from self._choose(spec, [setting.config.model], above)
            spec = evolve(spec, compaction=Custom(evolve(setting.config, model=summariser)))
        model = (yield from self._choose(spec, spec.models, above)) if spec.models else None
        return resolve(spec, above, model, child=child)

    def _choose(self, spec: AgentSpec, names: Sequence[str], above: Profile) -> Do[str | None]:
        """Code means what it says. A file may have been written for another tool's models."""
        aliases = {key.lower(): name for key, name in (yield from self.catalog.aliases()).items()}
        for name in names:
            if name.lower() in aliases or spec.path is None or name == above.model:
                return aliases.get(name.lower(), name)
            if "/" in name:
                info = yield from catch(ModelError)(self.model.info(name))
                if not isinstance(info, ModelError):
                    return name
        if names[0] not in self._warned:
            self._warned.add(names[0])
            problem = f"{spec.name}: no model {names[0]!r} is set up, so it uses {above.model}"
            hint = "give it an alias in your config to change that"
            yield from self.events.emit(Warned(Source(agent=spec.name), f"{problem}; {hint}"))
        return None
