"""One provider's server, reached through its SDK. Everything that goes wrong leaves as a `Fault`.

The SDK authenticates and transports. Its typed parameters and events are not used: they cost
time in proportion to the history, and they hide whether a stream was whole.
"""

import asyncio
import json
import re
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias
from urllib.parse import quote, quote_plus, unquote, urlsplit
from weakref import WeakSet

import anyio
import anyio.lowlevel
from attrs import define, evolve, field, frozen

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
_decode = json.JSONDecoder(strict=False).decode

# For each event loop, the sockets that users' clients opened on it, and what will close them.
_LENT: dict[object, tuple[WeakSet[Any], AsyncGenerator[None, None]]] = {}


def parse(text: bytes) -> Any:
    """JSON, or None. Broken UTF-8 and raw newlines in strings are let through."""
    try:
        return _decode(text.removeprefix(BOM_UTF8).decode(errors="replace"))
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


@define
class Reader:
    """Finds the events in a body by what it holds, since imitators get its content type wrong."""

    _fault: Callable[[str, _Kind], Fault]
    _size: int = 0
    _rest: bytearray = field(factory=bytearray)  # Of the last line.
    _half: bool = False  # A CRLF that is cut in two is one line end, not a blank line as well.
    _data: list[bytes] = field(factory=list)  # The lines of an event that is not whole yet.
    _field: bytes = b""  # Of that event. Empty until the body turns out to be a stream.
    _others: list[bytes] = field(factory=list)

    def feed(self, chunk: bytes) -> Iterator[Any]:
        self._size += len(chunk)
        if self._size > _MAX_REPLY:
            raise self._fault(f"sent a reply of over {_MAX_REPLY >> 20} MB", "invalid")
        self._rest += chunk.removeprefix(b"\n" * self._half)
        self._half = chunk.endswith(b"\r") if chunk else self._half
        if b"\n" not in chunk and b"\r" not in chunk:
            return
        *lines, last = bytes(self._rest + b".").splitlines()
        self._rest, data = bytearray(last[:-1]), self._data
        for line in lines:
            name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
            if is_data := name in (b"data", b"error"):
                self._field = name
                data.append(value)
            elif not self._field and name not in (b"", b"event", b"id", b"retry"):
                self._others.append(line)
            # Most events are one line, and some servers send no blank line after it.
            if len(data) == 1 if is_data else data and not line.strip():
                text = b"\n".join(data).strip()
                if (event := DONE if text == b"[DONE]" else parse(text)) is not None:
                    yield {"error": event} if self._field == b"error" else event
                elif is_data:
                    continue
                elif text.startswith(b"{"):  # Else it is a keep-alive.
                    raise self._fault("sent a broken stream", "connection")
                data.clear()

    def end(self) -> Iterator[Any]:
        yield from self.feed(b"\r\r")
        if not self._field and (text := b"\n".join(self._others).strip()):
            if (whole := parse(text)) is not None:
                yield {"whole": whole}
            elif not text.startswith((b"{", b"[")):  # Else it was cut short.
                raise self._fault("answered with no model's reply: check the base URL", "invalid")


@frozen
class Connection:
    client: Any
    timeout: float | None = None  # None leaves the client's own.
    variable: str = ""  # Where its key comes from. Empty for a client of the user's.
    key: str = field(default="", repr=False)
    headers: Mapping[str, Any] = field(factory=dict, repr=False)
    root: str = field(default="", repr=False)  # Spares the SDK joining two URLs at each request.

    @cached_property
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

    async def _send(self, send: Any, path: str, seconds: float | None, headers: Any) -> Any:
        import httpx2

        options: dict[str, Any] = {"max_retries": 0, "headers": {**self.headers, **headers}}
        if seconds is not None:
            options["timeout"] = httpx2.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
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

    async def post(self, path: str, body: bytes, headers: Any) -> AsyncGenerator[Any, None]:
        """The events of a reply. One that was not streamed comes as `{"whole": reply}`."""
        response, client = None, self.client
        sent: dict[str, Any] = {"content": body} if self.plain else {"body": json.loads(body)}
        try:
            post = partial(client.post, stream=True, **sent)
            response = await self._send(post, self.root + path, self.timeout, headers)
            if "amazon.eventstream" in response.headers.get("content-type", ""):
                stream = load("anthropic").AsyncStream
                async for event in stream(cast_to=object, response=response, client=client):
                    yield event
                return
            reader = Reader(self.fault)
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    for event in reader.feed(chunk):
                        yield event
            for event in reader.end():
                yield event
        except Exception as error:
            raise error if isinstance(error, Fault) else self._fault(error, path) from None
        finally:
            if response is not None and not response.is_closed:
                with anyio.move_on_after(1, shield=True), suppress(Exception):
                    await response.aclose()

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
