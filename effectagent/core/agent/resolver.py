"""Turning a declaration into a profile, which takes finding out what its model names mean."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import Factory, evolve, frozen

from effectagent.core.agent.functions import Functions
from effectagent.core.agent.profiles import resolve
from effectagent.domain import AgentSpec, Custom, ModelError, Profile, Source, Warned
from effectagent.kernel import Do, catch, effect, service
from effectagent.services import Catalog, Events, Model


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
        if child:  # What the caller asked of one run holds for the agent that it asked.
            check = yield from service(Functions).check_for(spec.name)
            above = evolve(above, check=check, external=(), reviewed=False)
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
