"""One provider's server, reached through its SDK. Everything that goes wrong leaves as a `Fault`.

The SDK authenticates and transports. Its typed parameters and events are not used: they cost
time in proportion to the history, and they hide whether a stream was whole.
"""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias
from urllib.parse import quote, quote_plus, unquote, urlsplit
from weakref import WeakSet

import anyio
import anyio.lowlevel
from attrs import evolve, field, frozen

from effectagent.backends.providers import catalog
from effectagent.backends.providers.failures import Fault, refusal
from effectagent.domain import ContextOverflow, ModelError
from effectagent.lazy import load

CONNECT_SECONDS = 10.0
_DISCOVERY_SECONDS = 10.0
_MAX_REPLY = 256 << 20
_MAX_MESSAGE = 500

_Kind: TypeAlias = Literal["invalid", "server", "connection", "timeout"]

DONE = {"type": "[DONE]"}

# For each event loop, the sockets that users' clients opened on it, and what will close them.
_LENT: dict[object, tuple[WeakSet[Any], AsyncGenerator[None, None]]] = {}


def parse(text: bytes) -> Any:
    """JSON, or None. Broken UTF-8 and raw newlines in strings are let through."""
    try:
        return json.loads(text.decode("utf-8-sig", "replace"), strict=False)
    except (ValueError, RecursionError):
        return None


async def _close_with_loop(response: Any) -> None:
    """A user's client outlives the loop of a `run_sync`, and would use its sockets in the next."""
    loop = anyio.lowlevel.current_token().native_token

    async def closer() -> AsyncGenerator[None, None]:
        try:
            yield
        finally:  # A loop closes its generators just before it ends.
            for socket in list(_LENT.pop(loop)[0]):
                with suppress(Exception):
                    await anyio.aclose_forcefully(socket)

    if not isinstance(loop, asyncio.AbstractEventLoop):  # Trio's sockets belong to no loop.
        return
    if loop not in _LENT:
        _LENT[loop] = WeakSet(), closer()
        await anext(_LENT[loop][1])
    if socket := response.extensions.get("network_stream"):
        _LENT[loop][0].add(socket)


@frozen
class Connection:
    client: Any
    timeout: float | None = None  # None leaves the client's own.
    variable: str = ""  # Where its key comes from. Empty for a client of the user's.
    key: str = field(default="", repr=False)
    headers: Mapping[str, Any] = field(factory=dict, repr=False)

    @property
    def url(self) -> str:
        return catalog.shown(str(self.client.base_url))

    @cached_property
    def host(self) -> str:
        parts = urlsplit(self.url)
        return parts.netloc + ("" if parts.port else ":80" if parts.scheme == "http" else ":443")

    @property
    def plain(self) -> bool:
        """False for Azure's, Bedrock's and the like, which read and rewrite each request."""
        return type(self.client).__name__ in ("AsyncOpenAI", "AsyncAnthropic")

    async def _send(
        self, send: Any, path: str, timeout: float | None, headers: Mapping[str, Any]
    ) -> Any:
        import httpx2

        options: dict[str, Any] = {"max_retries": 0, "headers": {**self.headers, **headers}}
        if timeout is not None:
            options["timeout"] = httpx2.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS))
        response = None
        try:
            return (response := await send(path, cast_to=httpx2.Response, options=options))
        except Exception as error:
            response = getattr(error, "response", None)
            raise
        finally:
            if hasattr(response, "extensions") and not self.variable:
                await _close_with_loop(response)

    async def get(self, path: str, headers: Mapping[str, Any] | None = None) -> Any:
        """What an optional route says, or None. Fails only if no request could succeed."""
        seconds = min(self.timeout or _DISCOVERY_SECONDS, _DISCOVERY_SECONDS)
        try:
            with anyio.move_on_after(2 * seconds):
                response = await self._send(self.client.get, path, seconds, headers or {})
                return parse(response.content)
        except Exception as error:
            fault = self._fault(error, path)
            # A key that is refused here may only lack the right to list models.
            keyless = self.variable and not self.key and path == "/models"
            locked_out = keyless and getattr(error, "status_code", 0) == 401
            if locked_out or fault.error.kind == "unreachable":
                raise fault from None
        return None

    async def post(
        self, path: str, body: bytes, headers: Mapping[str, str]
    ) -> AsyncGenerator[Any, None]:
        """The events of a reply. One that was not streamed comes as `{"whole": reply}`."""
        response, client = None, self.client
        sent: dict[str, Any] = {"content": body} if self.plain else {"body": json.loads(body)}
        try:
            post = partial(client.post, stream=True, **sent)
            response = await self._send(post, path, self.timeout, headers)
            if "amazon.eventstream" in response.headers.get("content-type", ""):
                stream = load("anthropic").AsyncStream
                async for event in stream(cast_to=object, response=response, client=client):
                    yield event
                return
            async with (
                aclosing(response.aiter_bytes()) as chunks,
                aclosing(self._events(chunks)) as events,
            ):
                async for event in events:
                    yield event
        except Fault:
            raise
        except Exception as error:
            raise self._fault(error, path) from None
        finally:
            if response is not None and not response.is_closed:
                with anyio.move_on_after(1, shield=True), suppress(Exception):
                    await response.aclose()

    async def _events(self, chunks: AsyncIterator[bytes]) -> AsyncGenerator[Any, None]:
        """Go by what the body holds, since imitators get its content type wrong."""
        size, rest, data, streamed = 0, bytearray(), b"", False
        others: list[bytes] = []
        half = False
        while True:
            chunk = await anext(chunks, None)
            if chunk:  # A CRLF that is cut in two is one line end, not a blank line as well.
                chunk, half = chunk.removeprefix(b"\n" * half), chunk.endswith(b"\r")
            rest += b"\n" if chunk is None else chunk
            if (size := size + len(chunk or b"")) > _MAX_REPLY:
                raise self.fault(f"sent a reply of over {_MAX_REPLY >> 20} MB", "invalid")
            if chunk is not None and b"\n" not in chunk and b"\r" not in chunk:
                continue
            lines = bytes(rest).splitlines(keepends=True)
            rest = bytearray(b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop())
            for line in lines:
                name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
                if not line.strip() and data:
                    if data.lstrip().startswith(b"{"):
                        raise self.fault("sent a broken stream", "connection")
                    data = b""  # A keep-alive.
                if name not in (b"data", b"error"):
                    if not streamed and name not in (b"", b"event", b"id", b"retry"):
                        others.append(line)
                    continue
                streamed, data = True, data + value
                event = DONE if data.strip() == b"[DONE]" else parse(data)
                if event is not None:  # Else it may go on in the next line.
                    data = b""
                    yield {"error": event} if name == b"error" else event
            if chunk is None:
                break
        if data.strip():
            raise self.fault("sent a broken stream", "connection")
        if not streamed and (text := b"".join(others).strip()):
            if (whole := parse(text)) is not None:
                yield {"whole": whole}
            elif not text.startswith((b"{", b"[")):  # Else it was cut short.
                raise self.fault("answered with no model's reply: check the base URL", "invalid")

    def fault(self, problem: str, kind: _Kind) -> Fault:
        return Fault(ModelError(self.line(f"{self.url} {problem}"), kind))

    def refused(self, status: int, body: Any, headers: Mapping[str, str], path: str = "") -> Fault:
        """The server's own words, with where they come from and what to do."""
        fault = refusal(status, body, headers)
        error, lost = fault.error, status in (404, 405)
        advice = "check the model's name and the base URL" if lost else ""
        if error.kind == "auth":
            advice = f"{'check' if self.key else 'set'} {self.variable}"
            advice = advice if self.variable else "check the client's credentials"
        elif error.kind == "quota":
            advice = "check the account's balance and limits"
        what = "reported an error" if status == 200 else f"answered {status}"
        if isinstance(error, ContextOverflow):
            what = "refused the request as too long"
        where = self.url + (path if lost else "")
        words = fault.words = self.line(error.message)
        message = f"{where} {what}{words and ': '}{words}{advice and f' ({advice})'}"
        fault.error = evolve(error, message=message)
        return fault

    def _fault(self, error: BaseException, path: str) -> Fault:
        if hasattr(error, "status_code") and (response := getattr(error, "response", None)):
            body = getattr(error, "body", None)
            return self.refused(response.status_code, body, response.headers, path)
        # By name, since each SDK has its own errors, and a client may sit on httpx or httpx2.
        chain = [error]
        while (cause := chain[-1].__cause__) and cause not in chain:
            chain.append(cause)
        names = {base.__name__ for link in chain for base in type(link).__mro__}
        reason = next(filter(None, map(str, reversed(chain))), type(chain[-1]).__name__)
        nobody = {"GoogleAuthError", "NoCredentialsError", "TokenRetrievalError", "SSOError"}
        if names & nobody or "resolve credentials" in reason:
            problem = f"found no credentials for {self.url}: {reason}"
            return Fault(ModelError(self.line(problem), "auth"))
        if names & {"ConnectError", "ConnectTimeout", "ProxyError"}:
            advice = "check the URL and that the server is running"
            message = f"cannot reach {self.url}: {advice} ({self.line(reason)})"
            return Fault(ModelError(message, "unreachable"))
        if names & {"TimeoutException", "APITimeoutError"}:
            return self.fault("timed out: it sent nothing for too long", "timeout")
        if names & {"RequestError", "APIConnectionError", "OSError"}:
            return self.fault(f"dropped the connection ({reason})", "connection")
        return self.fault(f"could not be called: {type(error).__name__}: {error}", "invalid")

    def line(self, text: str) -> str:
        """One short line, safe for a terminal and a log: servers echo keys."""
        client = self.client
        parts = urlsplit(str(client.base_url))
        secrets = [self.key, unquote(parts.password or ""), *client.default_query.values()]
        names = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")
        secrets += [getattr(client, name, None) for name in names]
        for secret in secrets:
            if isinstance(secret, str) and len(secret) > 5:  # Shorter ones are placeholders.
                for form in (secret, quote(secret), quote(secret, safe=""), quote_plus(secret)):
                    text = text.replace(form, "***")
        text = re.sub(r"\b(Bearer|Basic) [\w.~+/=-]{12,}", r"\1 ***", text[: 4 * _MAX_MESSAGE])
        text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return text if len(text) <= _MAX_MESSAGE else f"{text[:_MAX_MESSAGE]}..."
