"""The tools of a run: the agent's own and the MCP servers'."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from attrs import evolve, field, frozen

from effectagent.domain import Access, Profile, RunError, ToolCall, ToolError, ToolSpec
from effectagent.kernel import Do, Effect, TimedOut, effect, fail, service, timeout
from effectagent.kernel.calls import Scheduler
from effectagent.kernel.effects import Failed, T
from effectagent.rules.permissions import verdict
from effectagent.rules.profiles import EXPLORE, is_offered, subagents, task_access
from effectagent.rules.prompts import roster_text
from effectagent.services import Catalog, Mcp, Tool, ToolContext, ToolOutput

_MASK = "[hidden-api-key]"
_UNWRITABLE = f"{_MASK} stands for a key, which writing it would destroy. Edit around it."


@frozen
class Toolbox:
    catalog: Catalog
    mcp: Mcp
    secrets: tuple[str, ...] = field(default=(), repr=False)  # Kept out of every result.

    @effect
    def offer(self, profile: Profile) -> Do[tuple[ToolSpec, ...]]:
        tools = {**(yield from self.catalog.tools()), **(yield from self.mcp.tools())}
        specs = {name: tool.spec for name, tool in tools.items() if is_offered(profile, name)}
        if task := specs.get("task"):
            agents = subagents((yield from self.catalog.agents()))
            agents = [spec for spec in agents if spec is not EXPLORE or "read" in tools]
            allowed = [a for a in agents if verdict(profile.rules, task_access(a)) != "deny"]
            specs["task"] = evolve(task, description=task.description + roster_text(allowed))
        return tuple(specs.values())

    @effect
    def needs(self, call: ToolCall, context: ToolContext) -> Do[Sequence[Access], ToolError]:
        tool: Tool = (yield self.catalog.tools()).get(call.name) or (yield from self._served(call))
        if tool.needs is None:
            return _by_name(call.name)
        checking = tool.needs(call.arguments, context)
        return (yield from _contained(checking.map(partial(_named, call.name))))

    @effect
    def run(self, call: ToolCall, context: ToolContext) -> Do[ToolOutput, ToolError | RunError]:
        tool: Tool = (yield self.catalog.tools()).get(call.name) or (yield from self._served(call))
        if _MASK in call.arguments and call.name in ("write", "edit", "bash"):
            return (yield from fail(ToolError(_UNWRITABLE)))
        work = tool.run(call.arguments, context)
        if tool.timeout is not None:
            work = timeout(work, tool.timeout).alt(_unsettled)
        # What escapes a subagent is the runtime's business, not the model's.
        if call.name == "task":
            return (yield from work)
        try:
            output = yield from _contained(work)
        except Failed as failed:
            if (text := self._masked(str(failed.error))) == str(failed.error):
                raise
            return (yield from fail(ToolError(text)))
        text = self._masked(output.text)
        return output if text == output.text else evolve(output, text=text)

    def _masked(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, _MASK)
        return text

    def _served(self, call: ToolCall) -> Do[Tool, ToolError]:
        tool = (yield from self.mcp.tools()).get(call.name)
        return tool or (yield from fail(ToolError(f"The tool {call.name} is no longer there.")))


def _unsettled(error: Exception) -> Exception:
    """A thread cannot be stopped, and neither can what a tool has set off elsewhere."""
    caution = "It may have taken effect, or may still be running. Check before you repeat it."
    return ToolError(f"The call {error}. {caution}") if isinstance(error, TimedOut) else error


@lru_cache(maxsize=1024)
def _by_name(tool: str) -> Sequence[Access]:
    return (Access(tool),)


def _named(tool: str, given: Access | Iterable[Access] | None) -> Sequence[Access]:
    """Whatever else a tool says that it does, the rules that name the tool apply."""
    accesses = [given] if isinstance(given, Access) else list(given or ())
    if not all(isinstance(each, Access) for each in accesses):
        raise TypeError(f"the `needs` of {tool} must give a list of Access, not {given!r:.60}")
    if any(each.tool == tool for each in accesses):
        return accesses
    return [*accesses, *(Access(tool, each.target) for each in accesses)] or _by_name(tool)


def _contained(work: Effect[T, Any]) -> Do[T, ToolError]:
    """Whatever goes wrong in a tool is told to the model."""
    error: BaseException
    try:
        value: T = yield work
        return value
    except Failed as failed:
        error = failed.error
    except (Exception, SystemExit) as raised:
        error = raised
    except GeneratorExit:
        raise
    except BaseException as raised:
        if not (yield from service(Scheduler).is_stray(raised)):
            raise
        error = raised
    if not isinstance(error, ToolError):
        error = ToolError(f"{type(error).__name__}: {error}")
    return (yield from fail(error))
