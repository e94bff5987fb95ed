"""The plainest implementation of each small service."""

from collections.abc import Mapping, Sequence

from attrs import field, frozen

from effectagent.core.session.sessions import unheard
from effectagent.core.session.tokens import estimate
from effectagent.domain import AgentSpec, Environment, Instructions, Skill, ToolError
from effectagent.kernel import Effect, effect, fail, succeed
from effectagent.services import Memory, Store, Tool


class Unheard:
    emit = staticmethod(unheard)


class FixedSecrets:
    def __init__(self, secrets: Sequence[str] = ()) -> None:
        self._known = succeed(secrets)

    def known(self) -> Effect[Sequence[str]]:
        return self._known


class WeightedBytes:
    estimate = staticmethod(effect(estimate))


class NoServers:
    def tools(self) -> Effect[Mapping[str, Tool]]:
        return succeed({})

    def instructions(self) -> Effect[Sequence[Instructions]]:
        return succeed(())


class NoRemote:
    def call(self, agent: AgentSpec, prompt: str, conversation: str) -> Effect[str, ToolError]:
        return fail(ToolError("this interpreter cannot call remote agents"))


class NoProject:
    def environment(self) -> Effect[Environment]:
        return succeed(Environment("/workspace", git=False, platform="unknown"))

    def instructions(self) -> Effect[Sequence[Instructions]]:
        return succeed(())

    def instructions_for(self, path: str) -> Effect[Sequence[Instructions]]:
        return succeed(())

    def skills(self) -> Effect[Sequence[Skill]]:
        return succeed(())

    def skill(self, name: str) -> Effect[str, ToolError]:
        return fail(ToolError(f"No skill is named {name!r}."))


@frozen
class FixedCatalog:
    _tools: Mapping[str, Tool] = field(factory=dict)
    _agents: Sequence[AgentSpec] = ()
    _aliases: Mapping[str, str] = field(factory=dict)

    def tools(self) -> Effect[Mapping[str, Tool]]:
        return succeed(self._tools)

    def agents(self) -> Effect[Sequence[AgentSpec]]:
        return succeed(self._agents)

    def aliases(self) -> Effect[Mapping[str, str]]:
        return succeed(self._aliases)


def memory_in(store: Store) -> Memory:
    return store
