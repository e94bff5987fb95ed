"""One resolver and one factory for every agent: from code, from a file, or built in."""

from collections.abc import Sequence

from attrs import Factory, evolve, frozen
from returns.result import Success

from effectagent import domain
from effectagent.domain import AgentSpec, CompactionSetting, Custom, Policy, Profile
from effectagent.kernel import Do, attempt, effect, service
from effectagent.services import Catalog, Events, Model

_DEFAULTS = Profile().compaction


def resolve_compaction(declared: CompactionSetting, parent: Policy | None = None) -> Policy:
    """Give the compaction in force: what is declared, or else the parent's, or the defaults."""
    if isinstance(declared, domain.Disabled):
        return Policy(None, "declared")
    if isinstance(declared, Custom):
        return Policy(declared.config, "declared")
    if parent is None or parent.source == "defaults":
        return _DEFAULTS
    return Policy(parent.config, "parent")


def resolve(spec: AgentSpec, above: Profile, model: str | None, *, child: bool) -> Profile:
    """The profile of `spec` under `above`: its parent's, or the caller's for a primary agent.

    `model` is the declared model, resolved. None keeps the one above.
    """
    model = model or above.model
    same = model == above.model  # A window or a temperature suits only the model it was set for.
    temperature, top_p = (above.temperature, above.top_p) if same else (None, None)
    forbidden = tuple(domain.Rule(tool, "*", "deny") for tool in spec.disallowed_tools)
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


@frozen
class Resolver:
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
        aliases = {k.lower(): name for k, name in (yield from service(Catalog).aliases()).items()}
        for name in names:
            if name.lower() in aliases or spec.path is None or name == above.model:
                return aliases.get(name.lower(), name)
            if "/" in name and isinstance((yield from attempt(service(Model).info(name))), Success):
                return name
        if names[0] not in self._warned:
            self._warned.add(names[0])
            problem = f"{spec.name}: no model {names[0]!r} is set up, so it uses {above.model}"
            problem += "; give it an alias in your config to change that"
            yield from service(Events).emit(domain.Warned(domain.Source(agent=spec.name), problem))
        return None
