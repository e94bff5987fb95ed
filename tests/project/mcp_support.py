"""A runtime with MCP servers, and no agent."""

import json
import os
import shutil
from contextlib import asynccontextmanager

import pytest

from effectagent.backends.mcp import StdioServer, mcp_servers
from effectagent.backends.runtimes.live import open_runtime
from effectagent.kernel import Interpreter, service
from effectagent.services import Events, Mcp
from tests.project.support import Heard

mcp = service(Mcp)


class Client(Heard):
    async def run(self, effect):
        return (await self.runtime.run(effect)).unwrap()

    async def call(self, name, text=None, *, raw=None):
        """The output, or the error's message."""
        tool = (await self.run(mcp.tools()))[f"mcp__oven__{name}"]
        arguments = raw or ("" if text is None else json.dumps({"text": text}))
        result = await self.runtime.run(tool.run(arguments, None))
        return result.alt(str).value_or(None) or result.failure().message


@asynccontextmanager
async def connected(servers, **options):
    client = Client()
    interpreter = Interpreter(mcp_servers(servers, **options)).provide(Events, client)
    async with open_runtime(interpreter) as client.runtime:
        yield client


def everything():
    """npm's reference server."""
    if not shutil.which("mcp-server-everything"):
        reason = "needs npm install -g @modelcontextprotocol/server-everything"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return StdioServer("mcp-server-everything")
