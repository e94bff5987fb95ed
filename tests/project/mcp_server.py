"""A server on the official SDK. With `http` it prints its port and serves both HTTP transports."""

import base64
import os
import socket
import sys

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.sse import SseServerTransport
from mcp.server.stdio import stdio_server
from starlette.responses import Response

NAMES = ["echo", "picture", "refuse", "hang", "die", "pid", "env", "a.b", "a_b", "long" * 30]
PNG = base64.b64encode(b"\x89PNG" + b"x" * 2_000_000).decode()


async def list_tools(_, params):
    start = int((params and params.cursor) or 0)
    tools = [
        types.Tool(
            name=name,
            description=f"Does {name}.",
            input_schema={"type": "object"},
            annotations=types.ToolAnnotations(
                read_only_hint=name == "echo", destructive_hint=name == "a_b" or None
            ),
        )
        for name in NAMES[start : start + 3]
    ]
    cursor = str(start + 3) if start + 3 < len(NAMES) else None
    return types.ListToolsResult(tools=tools, next_cursor=cursor)


async def call_tool(_, params):
    name, arguments = params.name, params.arguments or {}
    if name == "hang":
        await anyio.sleep_forever()
    if name == "die":
        print("out of flour", file=sys.stderr, flush=True)
        os._exit(1)
    said = {"pid": os.getpid(), "env": os.environ.get(arguments.get("text", ""))}
    content = [types.TextContent(text=str(said.get(name, arguments.get("text", name))))]
    if name == "picture":
        content.append(types.ImageContent(data=PNG, mime_type="image/jpeg"))
        content.append(types.ImageContent(data="PHN2Zy8+", mime_type="image/svg+xml"))
    return types.CallToolResult(content=content, is_error=name == "refuse")


server = Server("oven", instructions="Preheat.", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve(transport):
    async with transport as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http():
    streamable, sse = server.streamable_http_app(), SseServerTransport("/messages")

    async def app(scope, receive, send):
        if scope["type"] == "http" and (b"key", b"Bearer sk-right") not in scope["headers"]:
            await Response(status_code=401)(scope, receive, send)
        elif scope.get("path") == "/sse":
            await serve(sse.connect_sse(scope, receive, send))
        elif scope.get("path") == "/messages":
            await sse.handle_post_message(scope, receive, send)
        else:
            await streamable(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listening:
        print(listening.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listening])


if "http" in sys.argv:
    serve_http()
else:
    print("a banner where none belongs", flush=True)
    print("chatter", file=sys.stderr, flush=True)
    anyio.run(serve, stdio_server())
