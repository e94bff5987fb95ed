"""Logging in to hosted servers. The SDK runs the flow, stores the tokens and refreshes them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import anyio
from attrs import field, frozen
from mcp.client import oauth
from mcp.client.oauth import Challenge, Discovery, OAuthApp, ServerSettings, StepContext, UserAuth

from effectagent.backends.local.config import config_folder
from effectagent.backends.mcp.connection import Connection
from effectagent.backends.mcp.servers import HttpServer, Server, can_log_in, redact
from effectagent.domain import RunError

CLIENT = "effectagent"  # The name that the user sees when they agree.
USER = "local"
LOGIN_SECONDS = 300  # For the user to finish in the browser.
_CONNECT_SECONDS = 30
_KEYS = ("clientId", "clientSecret", "callbackPort", "scopes")


@frozen
class Logins:
    """The user's tokens, in a file that only they can read. It notes each one, for masking."""

    secrets: set[str] = field(factory=set, repr=False)
    _file: oauth.FileOAuthStore = field(
        factory=lambda: oauth.FileOAuthStore(config_folder() / "oauth", encryption_key=None)
    )

    async def stored(self, server: Server) -> UserAuth | None:
        """What sends and refreshes the token, if the user has logged in. It opens no browser."""
        if not (can_log_in(server) and (config_folder() / "oauth").exists()):
            return None
        assert isinstance(server, HttpServer)
        auth = OAuthApp(CLIENT, store=self).auth(server.url, user_id=USER)
        return auth if await auth.get_tokens() else None

    async def get(self, key: oauth.StoreKey, /) -> str | None:
        return self._noted(await self._file.get(key))

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await self._file.compare_and_set(key, expected, self._noted(value), ttl)

    def _noted(self, value: str | None) -> str | None:
        with suppress(ValueError):  # The store holds other things too.
            if tokens := oauth.StoredTokens.model_validate_json(value or "").tokens:
                client = tokens.client.client_secret if tokens.client else None
                found = (tokens.access_token, tokens.refresh_token, client)
                self.secrets.update(filter(None, found))
        return value


async def log_in(name: str, server: HttpServer) -> None:
    """Let the user authorize us in their browser, and store the tokens. Raises `RunError`."""
    logins = Logins()
    try:
        auth = _auth(server, logins)
        challenge = await _challenge(name, server)
        await oauth.authorize_in_browser(auth, challenge, timeout=LOGIN_SECONDS)
        return
    except oauth.PreRegistrationRequiredError as error:
        problem = f"register an application with {error.issuer}, then give the server an "
        problem += '"oauth" with its "clientId" and "callbackPort"'
    except (oauth.OAuthError, ValueError) as error:
        problem = redact(server, str(error), logins.secrets)
    raise RunError(f"cannot log in to {name}: {problem}")


def _auth(server: HttpServer, logins: Logins) -> UserAuth:
    if unknown := server.oauth.keys() - set(_KEYS):
        raise ValueError(f'"oauth" takes {", ".join(_KEYS)}, but not {min(unknown)}')
    port = server.oauth.get("callbackPort")
    if port is not None and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError('"callbackPort" must be a number from 1 to 65535')
    back = port and f"http://localhost:{port}/callback"
    settings = {server.url: ServerSettings(redirect_uri=back, allow_fixed_redirect_uri=bool(port))}
    app = OAuthApp(CLIENT, store=logins, server_settings=settings, steps=_Steps(server.oauth))
    return app.auth(server.url, user_id=USER)


@frozen
class _Steps(oauth.OAuthSteps):
    """What these choose is stored with the tokens, so a later run needs no settings."""

    given: Mapping[str, str] = field(repr=False)

    async def select_scopes(self, ctx: StepContext, discovery: Discovery, /) -> list[str]:
        return self.given.get("scopes", "").split() or await super().select_scopes(ctx, discovery)

    async def get_client(
        self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /
    ) -> oauth.RegisteredClient:
        if "clientId" not in self.given:
            # A server that has forgotten a client tells only the browser, so none is used again.
            return await super().get_client(replace(ctx, reusable_client=None), discovery, scopes)
        return oauth.RegisteredClient(
            issuer=discovery.authorization_server.issuer,
            client_id=self.given["clientId"],
            client_secret=self.given.get("clientSecret"),
        )


async def _challenge(name: str, server: HttpServer) -> Challenge | None:
    """A server's refusal of a stranger says where to log in, and which scopes to ask for."""
    found: list[Challenge | None] = []

    async def note(_: UserAuth, challenge: Challenge | None) -> None:
        found.append(challenge)

    async def stranger(_: Server) -> UserAuth:
        app = OAuthApp(CLIENT, store=oauth.InMemoryOAuthStore(), authorization_handler=note)
        return app.auth(server.url, user_id=USER)

    async with anyio.create_task_group() as group:
        connection = Connection(name, server, group, stranger, _CONNECT_SECONDS)
        await connection.settled()
        group.cancel_scope.cancel()
    if connection.problem and not found:
        raise oauth.OAuthError(connection.problem)
    return next(iter(found), None)  # Some servers refuse only certain calls.


async def log_out(name: str, server: HttpServer) -> bool:
    """Delete the tokens, and ask their issuer to revoke them. Gives whether there were any."""
    try:
        if auth := await Logins().stored(server):
            await auth.delete_tokens()
    except oauth.OAuthError as error:
        raise RunError(f"cannot log out of {name}: {redact(server, str(error))}") from None
    return auth is not None
