"""A server's resources, which the model reaches through two tools of ours."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mcp import Client
from mcp.shared.exceptions import MCPError
from mcp.types import Tool, ToolAnnotations

from effectagent.backends.mcp.listing import every
from effectagent.backends.mcp.results import joined, to_part
from effectagent.services import ToolOutput

_EMPTY = "(empty)"  # Stands for the cursor "", which from a model means the first page.


def _tool(name: str, description: str, **parameters: Any) -> Tool:
    return Tool(
        name=name,
        description=description,
        input_schema={"type": "object", **parameters},
        annotations=ToolAnnotations(read_only_hint=True),
    )


async def _list(client: Client, arguments: Mapping[str, Any], _: object) -> ToolOutput:
    cursor = arguments.get("cursor") or None
    page = await client.list_resources(cursor="" if cursor == _EMPTY else cursor)
    items: list[tuple[str, Any]] = [(item.uri, item) for item in page.resources]
    if cursor is None:
        with suppress(MCPError):  # A server need not have templates.
            templates = await every(client.list_resource_templates, "resource_templates")
            items += [(item.uri_template, item) for item in templates]
    lines = [f"{uri} ({item.name}) {item.description or ''}".strip() for uri, item in items]
    if page.next_cursor is not None and (following := page.next_cursor or _EMPTY) != cursor:
        lines.append(f"There are more. List them with this cursor: {following}")
    return joined(lines)


async def _read(client: Client, arguments: Mapping[str, Any], _: object) -> ToolOutput:
    if not isinstance(uri := arguments.get("uri"), str):
        return ToolOutput("Invalid arguments: `uri` must be text.", is_error=True)
    return joined([to_part(item) for item in (await client.read_resource(uri)).contents])


RESOURCE_TOOLS = (
    (
        _tool(
            "list_resources",
            "List the documents and data that this server has to read, each with its URI.",
            properties={"cursor": {"type": "string", "description": "For a further page."}},
        ),
        _list,
    ),
    (
        _tool(
            "read_resource",
            "Read one of this server's resources. If its URI has {placeholders}, fill them in.",
            properties={"uri": {"type": "string"}},
            required=["uri"],
        ),
        _read,
    ),
)
