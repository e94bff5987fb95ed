from __future__ import annotations

from collections.abc import Mapping, Sequence

from effectagent.coding.hooks.around_runs import AroundPrompts, AroundStops
from effectagent.coding.hooks.around_tools import AroundTools, step_unless_stopped
from effectagent.coding.hooks.declaration import CommandHook
from effectagent.coding.hooks.running import Hooks
from effectagent.kernel import Interpreter, Layer, around
from effectagent.services import Profiles, Review, Sessions, Tools


def command_hooks(declared: Sequence[CommandHook], workspace: str, env: Mapping[str, str]) -> Layer:
    """Run these hooks. A service is wrapped only if some hook needs that."""
    hooks, events = Hooks(tuple(declared), workspace, env), {hook.event for hook in declared}
    tools, prompts, stops = AroundTools(hooks), AroundPrompts(hooks), AroundStops(hooks)
    layers: list[Layer] = []
    if events & {"PreToolUse", "PostToolUse"}:
        layers += [around(Tools.offer)(tools.offer), around(Tools.needs)(tools.needs)]
        layers += [around(Tools.run)(tools.run), step_unless_stopped]
    if "UserPromptSubmit" in events:
        layers += [around(Sessions.create)(prompts.create), around(Sessions.append)(prompts.append)]
    if "Stop" in events:
        layers += [around(Profiles.resolve)(stops.resolve), around(Review.objection)(stops.review)]
    return Interpreter(*layers)
