"""Agents elsewhere, over A2A. The official SDK is imported only when one is called or served."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from effectagent.domain import AgentSpec, ToolError
from effectagent.extras import MissingExtra, require
from effectagent.kernel import Interpreter, Layer, blocking
from effectagent.lazy import load
from effectagent.services import Remote

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from effectagent import Agent


def remote_agents(*, timeout: float = 1800) -> Layer:
    """A layer that calls agents declared with a `url`, and gives each call `timeout` seconds."""
    if not timeout > 0:
        raise ValueError("timeout must be more than 0 seconds")
    kept: dict[str, Any] = {}

    async def call(agent: AgentSpec, prompt: str, conversation: str) -> str:
        """Nothing is held open: each call connects for itself."""
        from effectagent.backends.mcp.servers import describe

        try:
            if not agent.trusted and "${" in f"{agent.url} {[*agent.headers.values()]}":
                what = f"{agent.path or 'its declaration'} would send it environment variables"
                raise ValueError(f"{what}; read that, and pass --trust to agree")
            server = describe({"url": agent.url or " ", "headers": agent.headers})
            require("a2a")
        except (ValueError, MissingExtra) as error:
            raise ToolError(f"the remote agent {agent.name} was not called: {error}") from None
        client = await blocking(lambda: load("effectagent.backends.a2a.client"))
        return str(await client.call(agent, server, prompt, conversation, timeout, kept))

    return Interpreter().provide(Remote, SimpleNamespace(call=call))


def a2a_app(
    agent: Agent, interpreter: Interpreter | None = None, *, token: str | None = None
) -> Starlette:
    """An ASGI app that serves `agent` over A2A, on asyncio. What needs approval is refused.

    Callers must send the bearer `token`. Without one, only programs on this machine are served.
    """
    require("a2a")
    from effectagent.backends.a2a.server import serve

    return serve(agent, interpreter, token)
