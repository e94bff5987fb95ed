"""What `effectagent mcp login` and `logout` do."""

from __future__ import annotations

import anyio
from mcp.client.oauth import (
    Challenge,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    UserAuth,
    authorize_in_browser,
)
from returns.result import Failure, Result, Success

from effectagent.adapters.mcp.connection import Connection
from effectagent.adapters.mcp.oauth import Logins
from effectagent.adapters.mcp.servers import HttpServer, redact

LOGIN_SECONDS = 300  # For the user to finish in the browser.
_CONNECT_SECONDS = 30


async def log_in(name: str, server: HttpServer) -> Result[None, str]:
    """Let the user authorize us in their browser, and store the tokens."""
    logins = Logins()
    try:
        challenge = await _challenge(name, server, logins)
        await authorize_in_browser(logins.auth(server), challenge, timeout=LOGIN_SECONDS)
    except OAuthError as error:
        return Failure(redact(server, str(error), logins.secrets))
    return Success(None)


async def _challenge(name: str, server: HttpServer, logins: Logins) -> Challenge | None:
    """A server's refusal of a stranger says where to log in, and which scopes to ask for."""
    found: list[Challenge | None] = []

    async def note(_: UserAuth, challenge: Challenge | None) -> None:
        found.append(challenge)

    stranger = OAuthApp("effectagent", store=InMemoryOAuthStore(), authorization_handler=note)
    auth = stranger.auth(server.url, user_id="local")
    connection = Connection(name, server, _CONNECT_SECONDS, logins, auth=auth)
    async with anyio.create_task_group() as group:
        group.start_soon(connection.hold)
        await connection.settled()
        group.cancel_scope.cancel()
    if connection.problem and not found:
        raise OAuthError(connection.problem)
    return next(iter(found), None)  # Some servers refuse only certain calls.


async def log_out(server: HttpServer) -> Result[bool, str]:
    """Delete the tokens, and ask their issuer to revoke them. Gives whether there were any."""
    try:
        if auth := await Logins().stored(server):
            await auth.delete_tokens()
    except OAuthError as error:
        return Failure(redact(server, str(error)))
    return Success(auth is not None)
