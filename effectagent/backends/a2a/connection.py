"""Finding an agent from its address. No request ever leaves the origin that was declared."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from itertools import groupby
from typing import Any

import httpx2
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.client.errors import AgentCardResolutionError
from a2a.types import AgentCard, Part
from attrs import frozen
from google.protobuf.json_format import MessageToDict

PATIENCE = 30  # Seconds to connect, and for a request that does no work.
MAX_REPLY = 32_000_000  # Bytes.
_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_CARDS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_ITSELF = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


class Problem(Exception):
    """Completes the sentence "the remote agent ...". It may still hold secrets."""


@asynccontextmanager
async def connected(url: str, headers: Mapping[str, str]) -> AsyncIterator[Client]:
    home = httpx2.URL(url)

    async def confine(request: httpx2.Request) -> None:
        if _origin(request.url) != _origin(home):
            raise Problem(
                f"points to another origin, {_origin(request.url)}, so nothing was sent there: "
                "if that is right, declare it as the url"
            )

    async def bound(response: httpx2.Response) -> None:
        if response.headers.get("content-encoding", "identity") != "identity":
            raise Problem("sent a compressed reply, which was not asked for")
        response.stream = _Bounded(response.stream)

    async with httpx2.AsyncClient(
        headers={**headers, "Accept-Encoding": "identity"},
        auth=(home.username, home.password) if home.userinfo else None,
        params=home.params or None,
        timeout=httpx2.Timeout(None, connect=PATIENCE),
        follow_redirects=True,
        event_hooks={"request": [confine], "response": [bound]},
    ) as http:
        card = await _card(http, home)
        for interface in card.supported_interfaces:
            if interface.protocol_binding in _BINDINGS:
                interface.url = str(_as_declared(home.join(interface.url), home))
        if not any(each.protocol_binding in _BINDINGS for each in card.supported_interfaces):
            raise Problem("offers neither JSON-RPC nor HTTP+JSON in its card")
        config = ClientConfig(
            streaming=False, polling=True, httpx_client=http, supported_protocol_bindings=_BINDINGS
        )
        yield ClientFactory(config).create(card)


async def _card(http: httpx2.AsyncClient, home: httpx2.URL) -> AgentCard:
    path = home.raw_path.partition(b"?")[0].decode().rstrip("/")
    places = [path] if path.endswith(".json") else [at + c for at in (path, "") for c in _CARDS]
    for place in dict.fromkeys(places):
        try:
            resolver = A2ACardResolver(http, _origin(home), place)
            return await resolver.get_agent_card(http_kwargs={"timeout": PATIENCE})
        except AgentCardResolutionError as error:
            if error.status_code not in (404, 405):
                raise
    raise Problem(f"has no agent card at {places[0]} (HTTP 404): check its url")


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _as_declared(url: httpx2.URL, home: httpx2.URL) -> httpx2.URL:
    """Many cards give the address that their server listens on, not the one that reaches it."""
    if url.port == home.port and url.host in (home.host, *_ITSELF):
        return url.copy_with(scheme=home.scheme, host=home.host, username="", password="")
    return url


@frozen
class _Bounded(httpx2.AsyncByteStream):
    inner: Any

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self.inner:
            if (size := size + len(chunk)) > MAX_REPLY:
                raise Problem(f"sent a reply of more than {MAX_REPLY:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self.inner.aclose()


def text_of(parts: Iterable[Part], between: str = "\n") -> str:
    """A message as text. `between` joins neighbouring texts, and each other part gets a line."""
    runs = groupby(parts, lambda part: part.HasField("text"))
    return "\n".join((between if is_text else "\n").join(map(_text, run)) for is_text, run in runs)


def _text(part: Part) -> str:
    if part.HasField("data"):
        data = json.loads(json.dumps(MessageToDict(part.data)), parse_float=_number)
        return json.dumps(data, ensure_ascii=False)
    if part.HasField("url") or part.HasField("raw"):
        where = part.url or f"{len(part.raw):,} bytes, not shown"
        return f"[file {part.filename or part.media_type}: {where}]"
    return part.text


def _number(text: str) -> float:
    """Protobuf has only floats, so 3 arrives as 3.0."""
    return int(text[:-2]) if text.endswith(".0") else float(text)
