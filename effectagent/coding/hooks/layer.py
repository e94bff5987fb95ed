"""The layer that runs command hooks."""

from __future__ import annotations

from collections.abc import Sequence

from effectagent.coding.hooks.around_runs import AroundRuns
from effectagent.coding.hooks.around_tools import AroundTools
from effectagent.coding.hooks.declaration import CommandHook
from effectagent.coding.hooks.firing import Hooks
from effectagent.kernel import Interpreter, Layer, around
from effectagent.services import Loop, Sessions, Tools


def command_hooks(declared: Sequence[CommandHook], workspace: str) -> Layer:
    """Run these hooks. A service is wrapped only if some hook needs that."""
    hooks, events = Hooks(tuple(declared), workspace), {hook.event for hook in declared}
    tools, runs = AroundTools(hooks), AroundRuns(hooks)
    layers: list[Layer] = []
    if events & {"PreToolUse", "PostToolUse"}:
        layers += [around(Tools.needs)(tools.needs), around(Tools.run)(tools.run)]
    if events:
        layers += [around(Loop.step)(runs.step), around(Loop.run)(runs.run)]
    if "UserPromptSubmit" in events:
        layers.append(around(Sessions.append)(runs.append))
    return Interpreter(*layers)
