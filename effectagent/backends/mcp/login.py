"""What `effectagent mcp login` and `logout` do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import anyio
from attrs import field, frozen
from mcp.client.oauth import (
    Challenge,
    Discovery,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    UserAuth,
    authorize_in_browser,
)
from returns.result import Failure, Result, Success

from effectagent.backends.mcp.connection import Connection
from effectagent.backends.mcp.oauth import CLIENT, USER, Logins
from effectagent.backends.mcp.servers import HttpServer, redact

LOGIN_SECONDS = 300  # For the user to finish in the browser.
_CONNECT_SECONDS = 30
_KEYS = ("clientId", "clientSecret", "callbackPort", "scopes")


async def log_in(name: str, server: HttpServer) -> Result[None, str]:
    """Let the user authorize us in their browser, and store the tokens."""
    logins = Logins()
    try:
        auth = _auth(server, logins)
        challenge = await _challenge(name, server, logins)
        await authorize_in_browser(auth, challenge, timeout=LOGIN_SECONDS)
    except PreRegistrationRequiredError as error:
        return Failure(
            f"register an application with {error.issuer}, then give the server an "
            '"oauth" with its "clientId" and "callbackPort"'
        )
    except (OAuthError, ValueError) as error:
        return Failure(redact(server, str(error), logins.secrets))
    return Success(None)


def _auth(server: HttpServer, logins: Logins) -> UserAuth:
    if unknown := server.oauth.keys() - set(_KEYS):
        raise ValueError(f'"oauth" takes {", ".join(_KEYS)}, but not {min(unknown)}')
    port = server.oauth.get("callbackPort")
    if port is not None and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError('"callbackPort" must be a number from 1 to 65535')
    settings = ServerSettings(
        redirect_uri=port and f"http://localhost:{port}/callback",
        allow_fixed_redirect_uri=bool(port),
    )
    app = OAuthApp(
        CLIENT, store=logins, server_settings={server.url: settings}, steps=_Steps(server.oauth)
    )
    return app.auth(server.url, user_id=USER)


@frozen
class _Steps(OAuthSteps):
    """What these choose is stored with the tokens, so a later run needs no settings."""

    given: Mapping[str, str] = field(repr=False)

    async def select_scopes(self, ctx: StepContext, discovery: Discovery, /) -> list[str]:
        return self.given.get("scopes", "").split() or await super().select_scopes(ctx, discovery)

    async def get_client(
        self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /
    ) -> RegisteredClient:
        if "clientId" not in self.given:
            # A server that has forgotten a client tells only the browser, so none is used again.
            return await super().get_client(replace(ctx, reusable_client=None), discovery, scopes)
        return RegisteredClient(
            issuer=discovery.authorization_server.issuer,
            client_id=self.given["clientId"],
            client_secret=self.given.get("clientSecret"),
        )


async def _challenge(name: str, server: HttpServer, logins: Logins) -> Challenge | None:
    """A server's refusal of a stranger says where to log in, and which scopes to ask for."""
    found: list[Challenge | None] = []

    async def note(_: UserAuth, challenge: Challenge | None) -> None:
        found.append(challenge)

    stranger = OAuthApp(CLIENT, store=InMemoryOAuthStore(), authorization_handler=note)
    auth = stranger.auth(server.url, user_id=USER)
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
