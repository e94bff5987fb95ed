"""What an editor sends, in our own terms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from urllib.parse import unquote, urlsplit

from acp import RequestError, schema

from effectagent.backends.mcp import HttpServer, StdioServer
from effectagent.backends.mcp.servers import Server
from effectagent.domain import Image, UserMessage

INVALID, FAILED, NOT_FOUND = -32602, -32603, -32002  # The protocol's error codes.


def message_of(blocks: Iterable[object]) -> UserMessage:
    """A mention stays in its place in the sentence, and what it holds comes after the text."""
    text, attached, images = "", [], []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                text = _joined(text, block.text)
            case schema.ImageContentBlock():
                images.append(Image(block.mime_type, block.data))
            case schema.ResourceContentBlock():
                text = _joined(text, _name(block.uri))
            case schema.EmbeddedResourceContentBlock(
                resource=schema.TextResourceContents() as held
            ):
                text = _joined(text, _name(held.uri))
                attached.append(f"The content of {_name(held.uri)}:\n{held.text}")
            case schema.EmbeddedResourceContentBlock(
                resource=schema.BlobResourceContents() as blob
            ) if (blob.mime_type or "").startswith(("image/", "application/pdf")):
                images.append(Image(blob.mime_type or "", blob.blob))
            case _:
                raise RequestError(INVALID, "a prompt can hold only text, pictures and PDFs")
    return UserMessage("\n\n".join([text, *attached]), tuple(images))


def _joined(text: str, more: str) -> str:
    return f"{text} {more}" if text[-1:].strip() and more[:1].strip() else text + more


def _name(uri: str) -> str:
    """A file's path, which is what the tools take."""
    if not uri.startswith("file:"):
        return uri
    parts = urlsplit(uri)
    return unquote(parts.path) + (f"#{parts.fragment}" if parts.fragment else "")


def servers_of(given: Sequence[object] | None, folder: str) -> dict[str, Server]:
    servers: dict[str, Server] = {}
    for each in given or ():
        if isinstance(each, schema.McpServerStdio):
            env = {variable.name: variable.value for variable in each.env}
            servers[each.name] = StdioServer(each.command, tuple(each.args), env, folder)
        elif isinstance(each, schema.HttpMcpServer | schema.SseMcpServer):
            headers = {header.name: header.value for header in each.headers}
            servers[each.name] = HttpServer(each.url, headers, each.type == "sse")
        else:
            raise RequestError(INVALID, "an MCP server must be on stdio, HTTP or SSE")
    return servers
