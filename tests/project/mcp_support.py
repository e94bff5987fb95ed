"""A runtime with MCP servers, and no agent."""

import json
from contextlib import asynccontextmanager

from effectagent.adapters.mcp import mcp_servers
from effectagent.kernel import Interpreter, service
from effectagent.runtimes.live import open_runtime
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
