"""Running the hooks of one event together."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import Factory, frozen

from effectagent.backends.rules.plan_mode import is_planning
from effectagent.coding.hooks.declaration import CommandHook
from effectagent.coding.hooks.running import Outcome, run_hook
from effectagent.domain import (
    View,
    Warned,
)
from effectagent.kernel import Do, gather, service
from effectagent.services import Events


@frozen
class Hooks:
    declared: Sequence[CommandHook]
    workspace: str
    stopped: dict[str, str] = Factory(dict)  # Why, by root session, until that run has ended.

    def each(self, event: str, facts: Mapping[str, Any]) -> dict[CommandHook, Mapping[str, Any]]:
        return {hook: facts for hook in self.declared if hook.event == event}

    def fire(self, jobs: Mapping[CommandHook, Mapping[str, Any]], view: View) -> Do[list[Outcome]]:
        info = view.info
        common = {
            "session_id": info.root,
            "transcript_path": os.devnull,  # The log is in the store, so there is no such file.
            "cwd": self.workspace,
            "permission_mode": "plan" if is_planning(view.profile.rules) else "default",
            **({"agent_id": info.id, "agent_type": view.profile.name} if info.parent else {}),
        }
        once = {(hook.command, hook.folder): hook for hook in jobs}.values()
        runs = (run_hook(h, {**common, "hook_event_name": h.event, **jobs[h]}) for h in once)
        outcomes = list((yield from gather(runs)))
        for outcome in outcomes:
            if outcome.warning:
                yield from service(Events).emit(Warned(view.source, outcome.warning))
            if outcome.stop:
                self.stopped[info.root] = outcome.stop
        return outcomes


def contexts(outcomes: Sequence[Outcome]) -> list[str]:
    return [f"A hook adds: {each.context}" for each in outcomes if each.context]


def objections(outcomes: Sequence[Outcome]) -> str:
    return "\n".join(each.reason for each in outcomes if each.decision == "deny")
