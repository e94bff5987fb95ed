"""The three ways to reach a server, and what each can tell of a failure."""

from __future__ import annotations

import codecs
import functools
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import IO, Any

import anyio
import httpx2
from attrs import define
from mcp import StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from effectagent.backends.mcp.servers import HttpServer, StdioServer
from effectagent.backends.mcp.wire import ENCODING, find_codec, mend_response

_MAX_EVENT = 64_000_000  # Bytes. The SDK's own limit is less than a screenshot can be.
_LAST_WORDS = 20_000  # Bytes.


@functools.cache
def _encoding() -> str:
    codecs.register(find_codec)
    return ENCODING


@define
class Transport:
    """Opens streams to a server, and keeps what explains their failure."""

    status: int = 200  # The SDK reports a refusal without its status, which names the cause.
    _stderr: IO[str] | None = None
    _written: str = ""

    @asynccontextmanager
    async def stdio(self, server: StdioServer) -> AsyncIterator[Any]:
        parameters = StdioServerParameters(
            command=server.command,
            args=[*server.args],
            env={**server.env},
            cwd=server.cwd,
            encoding=_encoding(),
        )
        # If asyncio is cancelled while it connects the pipes of a new process, it kills the process
        # but does not wait for it. So we can be cancelled only once the SDK has taken it over.
        with tempfile.TemporaryFile("a+") as self._stderr, anyio.CancelScope(shield=True) as scope:
            try:
                async with stdio_client(parameters, self._stderr) as streams:
                    scope.shield = False
                    yield streams
            finally:
                self._written = self.last_words()

    @asynccontextmanager
    async def http(self, server: HttpServer, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
        hooks: Any = {"response": [self._note, mend_response]}
        # Calls have their own deadlines.
        http = httpx2.AsyncClient(
            headers={**server.headers}, auth=auth, timeout=None, event_hooks=hooks
        )
        async with AsyncExitStack() as stack:
            if server.sse:
                streams: Any = sse_client(
                    server.url,
                    httpx_client_factory=lambda *_, **__: http,
                    max_sse_event_size=_MAX_EVENT,
                )
            else:
                streams = streamable_http_client(
                    server.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=_MAX_EVENT,
                    keep_open_on_network_error=True,
                )
            yield await stack.enter_async_context(streams)

    async def _note(self, response: httpx2.Response) -> None:
        if response.request.method == "POST" or response.status_code == 401:
            self.status = response.status_code

    def last_words(self) -> str:
        """The end of what the program wrote to stderr, which usually says why it stopped."""
        if self._stderr is None or self._stderr.closed:
            return self._written
        file = self._stderr.fileno()
        os.lseek(file, max(0, os.fstat(file).st_size - _LAST_WORDS), os.SEEK_SET)
        return os.read(file, _LAST_WORDS).decode(errors="replace")
