"""The tools of a run: the agent's own and the MCP servers'."""

from collections.abc import Mapping, Sequence

from attrs import evolve, frozen

from effectagent.core.run.calls import by_name, named
from effectagent.core.run.containment import MASK, contained
from effectagent.core.run.permissions import is_denied, matches, may_have, verdict
from effectagent.domain import Access, Paused, Profile, RunError, ToolCall, ToolError, ToolSpec
from effectagent.domain.errors import Waiting
from effectagent.domain.messages import CAUTION
from effectagent.kernel import Do, Effect, TimedOut, effect, fail, mistake, succeed, timeout
from effectagent.services import Catalog, Mcp, Tool, ToolContext, ToolOutput
from effectagent.services.tools import waiting_tool

_UNWRITABLE = f"{MASK} stands for a key, which writing it would destroy. Edit around it."
_CANNOT_WAIT = (
    "the tool {} runs an agent that is {}, but a plain tool cannot stop half way and go on later: "
    "make it a workflow, or give that agent as a subagent"
)


@frozen
class Toolbox:
    catalog: Catalog
    mcp: Mcp

    @effect
    def offer(self, profile: Profile) -> Do[tuple[ToolSpec, ...]]:
        own, served = (yield from self.catalog.tools()), (yield from self.mcp.tools())
        mine = (_of(profile, own, name) for name in own if "/" not in name)
        tools, listed = {tool.spec.name: tool for tool in mine if tool} | dict(served), {}
        names = set(profile.tools)  # Matching every tool with every name would be quadratic.
        globs = [each for each in names if "*" in each or "?" in each]
        for name, tool in tools.items():
            is_listed = tool.spec.name in names or any(matches(g, tool.spec.name) for g in globs)
            if is_listed and may_have(profile, tool.spec):
                # `needs` relies on this mark, which a tool that was made by hand may lack.
                unmarked = tool.needs and not tool.spec.guarded
                spec = evolve(tool.spec, guarded=True) if unmarked else tool.spec
                listed[name] = evolve(spec, deferrable=True) if name in served else spec
        specs = []
        for name, tool in tools.items():
            if tool.offer is None:
                specs += [listed[name]] if name in listed else []
            elif may_have(profile, tool.spec):
                specs += filter(None, [(yield from tool.offer(profile, listed))])
        given = (each.spec for each in profile.external if each.spec.name not in tools)
        return (*specs, *(spec for spec in given if not is_denied(profile.rules, spec)))

    def needs(self, call: ToolCall, context: ToolContext) -> Effect[Sequence[Access], ToolError]:
        spec, rules = context.view.briefing.by_name.get(call.name), context.view.profile.rules
        if spec and not (spec.guarded or any(rules)):  # Nothing could tell two such calls apart.
            return succeed(by_name(spec))
        return self._needs(call, context)

    @effect
    def _needs(self, call: ToolCall, context: ToolContext) -> Do[Sequence[Access], ToolError]:
        own = _of(context.view.profile, (yield from self.catalog.tools()), call.name)
        tool = own or (yield from self._find(call.name, context))
        if tool.needs is None:
            # Nobody should be asked about a call that could not run.
            rules = context.view.profile.rules
            asks = verdict(rules, by_name(tool.spec)[0]) == "ask"
            if asks and tool.check and (problem := tool.check(call.arguments)):
                raise ToolError(problem)
            return by_name(tool.spec)
        try:
            given = yield tool.needs(call.arguments, context)
        except BaseException as error:
            given = yield from contained(error, call.name)
        accesses = named(tool.spec, given)
        return (yield from fail(accesses)) if isinstance(accesses, ToolError) else accesses

    @effect
    def run(self, call: ToolCall, context: ToolContext) -> Do[ToolOutput, ToolError | RunError]:
        own = _of(context.view.profile, (yield self.catalog.tools()), call.name)
        tool = own or (yield from self._find(call.name, context))
        if MASK in call.arguments and tool.spec.local and not tool.spec.read_only:
            raise ToolError(_UNWRITABLE)
        work = tool.run(call.arguments, context)
        if tool.timeout is not None:
            work = timeout(work, tool.timeout).alt(_unsettled)
        try:
            output: ToolOutput | ToolError = yield work
        except Paused as paused:
            if tool.spec.repeatable or tool.spec.delegates or isinstance(paused, Waiting):
                raise
            raise mistake(RuntimeError(_CANNOT_WAIT.format(call.name, paused))) from None
        except BaseException as error:
            # A failure of the store under a subagent is the runtime's business.
            kept = RunError if tool.spec.delegates or tool.spec.nests else None
            output = yield from contained(error, call.name, kept)
        return (yield from fail(output)) if isinstance(output, ToolError) else output

    def _find(self, name: str, context: ToolContext) -> Do[Tool, ToolError]:
        """A tool that is not in the catalog."""
        tool = (yield from self.mcp.tools()).get(name)
        for given in () if tool else context.view.profile.external:
            if given.spec.name == name:
                return waiting_tool(given)
        return tool or (yield from fail(ToolError(f"The tool {name} is no longer there.")))


def _of(profile: Profile, tools: Mapping[str, Tool], name: str) -> Tool | None:
    return tools.get(f"{profile.name}/{name}") or tools.get(name)


def _unsettled(error: Exception) -> Exception:
    """A thread cannot be stopped, and neither can what a tool has set off elsewhere."""
    caution = f"It may have taken effect, or may still be running. {CAUTION}"
    return ToolError(f"The call {error}. {caution}") if isinstance(error, TimedOut) else error
