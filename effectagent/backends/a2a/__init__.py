"""Agents elsewhere, over A2A. The official SDK is imported only when one is called or served."""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING

from attrs import Factory, evolve, frozen

from effectagent.domain import AgentSpec, StoreError, ToolError
from effectagent.extras import MissingExtra, require
from effectagent.kernel import Interpreter, Layer, blocking, catch, effect, fail, provide, service
from effectagent.services import Remote, Store

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from effectagent import Agent
    from effectagent.backends.a2a.client import Conversation
    from effectagent.backends.mcp.servers import HttpServer

_REMEMBERED = 10_000
_CREDENTIAL = re.compile("auth|cookie|key|secret|token", re.IGNORECASE)


def remote_agents(*, timeout: float = 1800) -> Layer:
    """A layer that calls agents declared with a `url`, and gives each call `timeout` seconds."""
    if not timeout > 0:
        raise ValueError("timeout must be more than 0 seconds")
    return provide(Remote).value(_Remote(timeout))


@frozen
class _Remote:
    """It holds nothing open: each call connects for itself."""

    seconds: float
    _conversations: dict[str, Conversation] = Factory(dict)

    @effect
    async def call(self, agent: AgentSpec, prompt: str, conversation: str) -> str:
        try:
            server = _server(agent)
            require("a2a")
        except (ValueError, MissingExtra) as error:
            raise ToolError(f"the remote agent {agent.name} was not called: {error}") from None
        await blocking(lambda: importlib.import_module("effectagent.backends.a2a.client"))
        from effectagent.backends.a2a.client import Conversation, Problem
        from effectagent.backends.mcp.servers import redact

        # Two people may both name a session "test", but hardly in the same microsecond.
        info = await catch(StoreError)(service(Store).find(conversation))
        key = f"{agent.url} {conversation} {0 if isinstance(info, StoreError) else info.created}"
        talk = self._conversations[key] = self._conversations.pop(key, Conversation(key))
        if len(self._conversations) > _REMEMBERED:
            del self._conversations[next(iter(self._conversations))]
        try:
            text = await talk.ask(server.url, server.headers, prompt, self.seconds)
        except Problem as problem:
            said = " ".join(redact(server, str(problem)).split())[:2000]
            return await fail(ToolError(f"the remote agent {agent.name} {said}"))
        # An answer may well mention the address, or a header that is no secret.
        keys = {name: value for name, value in server.headers.items() if _CREDENTIAL.search(name)}
        return redact(evolve(server, url="", headers=keys), text)


def _server(agent: AgentSpec) -> HttpServer:
    """With variables expanded as for an MCP server. Raises ValueError, showing no value."""
    from effectagent.backends.mcp.servers import HttpServer, describe

    if not agent.trusted and any("${" in f"{t}" for t in (agent.url, *agent.headers.values())):
        raise ValueError(
            f"{agent.path or 'its declaration'} would send it environment variables; "
            "read that, and pass --trust to agree"
        )
    server = describe({"url": agent.url or " ", "headers": agent.headers})
    assert isinstance(server, HttpServer)
    return server


def a2a_app(
    agent: Agent, interpreter: Interpreter | None = None, *, token: str | None = None
) -> Starlette:
    """An ASGI app that serves `agent` over A2A, on asyncio. What needs approval is refused.

    Args:
        token: The bearer token that callers must send. Without one, only programs on this
            machine are served.
    """
    require("a2a")
    from effectagent.backends.a2a.server import application

    return application(agent, interpreter, token)
