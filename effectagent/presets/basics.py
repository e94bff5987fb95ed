"""The plainest implementation of each small service."""

from collections.abc import Mapping, Sequence

from attrs import field, frozen

from effectagent.core.session.sessions import unheard
from effectagent.core.session.tokens import estimate
from effectagent.domain import (
    AgentSpec,
    Environment,
    Instructions,
    Skill,
    ToolError,
)
from effectagent.kernel import Effect, effect, fail, succeed
from effectagent.services import Memory, Store, Tool


class Unheard:
    emit = staticmethod(unheard)


class Defaults:
    """Provides a service whose every method has a default."""


class FixedSecrets:
    def __init__(self, secrets: Sequence[str] = ()) -> None:
        self._known = succeed(secrets)

    def known(self) -> Effect[Sequence[str]]:
        return self._known


class WeightedBytes:
    def estimate(self, text: str) -> Effect[int]:
        return succeed(estimate(text))


class NoServers:
    @effect
    def tools(self) -> Mapping[str, Tool]:
        return {}

    @effect
    def instructions(self) -> Sequence[Instructions]:
        return ()


class NoRemote:
    def call(self, agent: AgentSpec, prompt: str, conversation: str) -> Effect[str, ToolError]:
        return fail(ToolError("this interpreter cannot call remote agents"))


class NoProject:
    @effect
    def environment(self) -> Environment:
        return Environment("/workspace", git=False, platform="unknown")

    @effect
    def instructions(self) -> Sequence[Instructions]:
        return ()

    @effect
    def instructions_for(self, path: str) -> Sequence[Instructions]:
        return ()

    @effect
    def skills(self) -> Sequence[Skill]:
        return ()

    def skill(self, name: str) -> Effect[str, ToolError]:
        return fail(ToolError(f"No skill is named {name!r}."))


@frozen
class FixedCatalog:
    _tools: Mapping[str, Tool] = field(factory=dict)
    _agents: Sequence[AgentSpec] = ()
    _aliases: Mapping[str, str] = field(factory=dict)

    def tools(self) -> Effect[Mapping[str, Tool]]:
        return succeed(self._tools)

    @effect
    def agents(self) -> Sequence[AgentSpec]:
        return self._agents

    @effect
    def aliases(self) -> Mapping[str, str]:
        return self._aliases


def memory_in(store: Store) -> Memory:
    return store
