"""What a server offers, read page by page."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio
from attrs import frozen
from mcp import Client
from mcp.shared.exceptions import MCPError
from mcp.types import Tool

MAX_LISTED = 10_000  # Of each kind, for each server.
_GLANCE_SECONDS = 5


@frozen
class Listing:
    tools: tuple[Tool, ...] = ()
    has_resources: bool = False


async def read_listing(client: Client) -> Listing:
    able = client.server_capabilities
    tools = await every(client.list_tools, "tools") if able.tools is not None else []
    has_resources = able.resources is not None and await _has_resources(client)
    return Listing(tuple(filter(_is_for_models, tools)), has_resources)


async def every(list_page: Callable[..., Awaitable[Any]], kind: str) -> list[Any]:
    """The items of all pages. A cursor that comes round again with nothing new ends the list."""
    items: dict[object, Any] = {}
    cursor: str | None = None
    seen: set[str | None] = set()
    while True:
        try:
            page = await list_page(cursor=cursor)
        except MCPError:
            if cursor != "":  # It is a cursor like any other, but some servers mean "the end".
                raise
            break
        known, listed = len(items), getattr(page, kind)
        items |= {(each.name, getattr(each, "uri_template", "")): each for each in listed}
        if known + len(listed) > MAX_LISTED:
            raise ValueError(f"it has more {kind} than the limit, {MAX_LISTED:,}")
        seen.add(cursor)
        if (cursor := page.next_cursor) is None or (cursor in seen and len(items) == known):
            break
    return list(items.values())


def _is_for_models(tool: Tool) -> bool:
    """A server with its own user interface keeps some tools for that alone."""
    visibility = (tool.meta or {}).get("ui", {}).get("visibility")
    return not isinstance(visibility, list | str) or "model" in visibility


async def _has_resources(client: Client) -> bool:
    """Many servers say that they have resources, and list none."""
    with anyio.move_on_after(_GLANCE_SECONDS):
        with suppress(MCPError, ValueError):
            if (page := await client.list_resources()).resources or page.next_cursor is not None:
                return True
        with suppress(MCPError, ValueError):
            return bool((await client.list_resource_templates()).resource_templates)
        return False
    return True  # It is slow because it has so many.
