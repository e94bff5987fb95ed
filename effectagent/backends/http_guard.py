"""Who may use a served agent: whoever has the token, or with none, programs on this machine."""

import hmac
import ipaddress
import re
from typing import Any

from attrs import field, frozen
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST = 16_000_000  # Bytes.
CARD = "/.well-known/agent-card.json"


def is_loopback(host: str) -> bool:
    """By its spelling alone, because a name can be made to resolve to anything."""
    try:
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_token(token: str | None) -> None:
    if token is not None and not (token and all("!" <= c <= "~" for c in token)):
        raise ValueError("the token must be ASCII with no spaces, and not empty")


@frozen
class Guard:
    app: ASGIApp
    token: str | None = field(repr=False)
    vouched: bool = False  # The app checks its callers itself, so they may come from anywhere.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def bounded() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_REQUEST:
                raise HTTPException(413)
            return message

        refusal = None if scope["type"] == "lifespan" else self._refusal(HTTPConnection(scope))
        await (refusal or self.app)(scope, bounded, send)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        headers = request.headers
        if self.token is None:
            # A web page's request has an Origin, or after DNS rebinding, a foreign Host.
            host = re.sub(r":\d+$", "", headers.get("host", ""))
            nearby = request.client is None or is_loopback(request.client.host)
            if self.vouched or (nearby and is_loopback(host) and "origin" not in headers):
                return None
            return PlainTextResponse("With no token, only local programs are served.", 403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        known = hmac.compare_digest(given.strip().encode(), self.token.encode())
        # The card is public, because it is what tells a client to bring a token.
        public = request.scope.get("method") == "GET" and request.scope["path"].endswith(CARD)
        if public or (known and scheme.lower() == "bearer"):
            return None
        return PlainTextResponse("A bearer token is needed.", 401, {"WWW-Authenticate": "Bearer"})


def server_owner(protocol: str, agent: Any) -> str:
    """Whose a server's sessions are, when its callers have no names."""
    return f"{protocol}:{ascii((agent.role or agent).name)[1:-1]:.100}"
