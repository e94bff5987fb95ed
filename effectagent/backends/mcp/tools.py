"""A server's tools as tools of ours."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from typing import TYPE_CHECKING, Any

from mcp import Client, types
from mcp.shared.dispatcher import ProgressFnT

from effectagent.backends.mcp.calls import Send, call
from effectagent.backends.mcp.listing import Listing
from effectagent.backends.mcp.names import tool_name
from effectagent.backends.mcp.resources import RESOURCE_TOOLS
from effectagent.backends.mcp.results import to_output
from effectagent.backends.rules.builtin import MUTATING
from effectagent.domain import Access, ToolSpec
from effectagent.kernel import Effect, succeed
from effectagent.services import Tool, ToolOutput

if TYPE_CHECKING:
    from effectagent.backends.mcp.pool import Pool

MAX_DESCRIPTION = 8000  # Characters, for each tool.


def tools_of(pool: Pool, server: str, listing: Listing, taken: Container[str]) -> dict[str, Tool]:
    """By our names for them, none of which is in `taken`."""
    theirs = sorted({tool.name: tool for tool in listing.tools}.items())
    sends: list[tuple[types.Tool, Send]] = [(tool, partial(_send, n)) for n, tool in theirs]
    if listing.has_resources:
        sends += RESOURCE_TOOLS
    tools: dict[str, Tool] = {}
    for listed, send in sends:
        name = _unique(server, listed.name, lambda name: name in taken or name in tools)
        tools[name] = Tool(
            _spec(name, listed), partial(call, pool, server, send), _needs(name, listed)
        )
    return tools


def _unique(server: str, tool: str, is_taken: Callable[[str], bool]) -> str:
    """`a.b` and `a_b` are one name once they are safe."""
    server, tool = server.replace("*", "_"), tool.replace("*", "_")
    name, count = tool_name(server, tool), 1
    while is_taken(name):
        count += 1
        name = tool_name(server, f"{tool}_{count}")
    return name


def _spec(name: str, listed: types.Tool) -> ToolSpec:
    reads = bool(listed.annotations and listed.annotations.read_only_hint)
    return ToolSpec(
        name,
        (listed.description or "").strip()[:MAX_DESCRIPTION],
        listed.input_schema,
        concurrent=reads,  # The order of changes may matter.
        repeatable=reads,
        read_only=reads,
        family="" if reads else MUTATING,
    )


def _needs(name: str, listed: types.Tool) -> Callable[..., Effect[list[Access]]] | None:
    """A tool that its server marks as destructive asks."""
    hints = listed.annotations
    if not hints or hints.read_only_hint or not hints.destructive_hint:
        return None
    return lambda *_: succeed([Access(name, default="ask", family=MUTATING)])


async def _send(
    name: str, client: Client, arguments: dict[str, Any], report: ProgressFnT
) -> ToolOutput:
    return to_output(await client.call_tool(name, arguments, progress_callback=report))
