"""Handoffs: another agent takes over a conversation, as a new profile in the same log."""

import re
from collections.abc import Mapping

from attrs import evolve

from effectagent import State
from effectagent.domain import AgentSpec, Continue, Done, Paused, RunError, StoreError, ToolSpec
from effectagent.kernel import Do, Layer, around, effect, service
from effectagent.rules import configuring
from effectagent.services import Loop, Profiles, Sessions, Tool, ToolContext, ToolOutput

# Each agent that has had the conversation, with the call that handed it over. The latest is last.
_TAKEN = State("handoffs", list[tuple[str, str]], default=[])
_sessions = service(Sessions)


def transfer_name(agent: str) -> str:
    return "transfer_to_" + re.sub(r"[^A-Za-z0-9_-]", "_", agent)[:52]


def transfer(to: AgentSpec) -> Tool:
    """The tool with which the model hands the conversation over."""

    @effect
    def run(arguments: str, context: ToolContext) -> Do[ToolOutput, StoreError]:
        def last(taken: list[tuple[str, str]]) -> list[tuple[str, str]]:
            return [*(each for each in taken if each[0] != to.name), (to.name, context.key)]

        yield from _TAKEN.update(context.view.info.id, last)
        return ToolOutput(f"{to.name} has the conversation now.")

    about = f"Hand this conversation over to {to.name}. {to.description}".strip()
    schema = {"type": "object", "properties": {}}
    spec = ToolSpec(transfer_name(to.name), about, schema, False, repeatable=True, read_only=True)
    return Tool(spec, run)


def handing_off(agents: Mapping[str, AgentSpec], validated: set[str]) -> Layer:
    """Every run starts as the first agent, so each step sees to it that the right one has it."""

    @around(Loop.step)
    def stepping(inner: Loop, session: str) -> Do[Continue | Paused | Done, RunError]:
        view = yield from _sessions.view(session)
        profile, open_calls = view.profile, {each.key for each in view.calls}
        # The other calls of the reply that hands over still belong to the agent that made them.
        taken = [agents[n] for n, key in _TAKEN.of(view) if key not in open_calls and n in agents]
        holds = all(spec.permissions in profile.rules for spec in taken)
        if taken and view.answer is None and not (holds and profile.name == taken[-1].name):
            # The rules of all who had it go on holding, so a handoff can only narrow them.
            rules = (*profile.rules[1:], *(spec.permissions for spec in taken))
            profile = yield from service(Profiles).resolve(taken[-1], profile, child=False)
            profile = evolve(
                profile,
                rules=(profile.rules[0], *dict.fromkeys([*rules, *profile.rules[1:]])),
                reviewed=profile.reviewed or profile.name in validated,
            )
            yield from _sessions.append(session, configuring(view, profile))
        return (yield from inner.step(session))

    return stepping
