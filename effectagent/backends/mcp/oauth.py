"""Logging in to hosted servers. The SDK runs the flow, stores the tokens and refreshes them."""

from __future__ import annotations

from contextlib import suppress

from attrs import define, field
from mcp.client.oauth import (
    FileOAuthStore,
    OAuthApp,
    StoredTokens,
    StoreKey,
    UserAuth,
)

from effectagent.backends.local.config import config_folder
from effectagent.backends.mcp.servers import HttpServer, Server

CLIENT = "effectagent"  # The name that the user sees when they agree.
USER = "local"


@define
class Logins:
    """The user's tokens, in a file that only they can read. It notes each one, for masking."""

    secrets: set[str] = field(factory=set, repr=False)
    _file: FileOAuthStore = field(
        factory=lambda: FileOAuthStore(config_folder() / "oauth", encryption_key=None)
    )

    async def stored(self, server: Server) -> UserAuth | None:
        """What sends and refreshes the server's token, if the user has logged in to it."""
        if not (can_log_in(server) and (config_folder() / "oauth").exists()):
            return None
        assert isinstance(server, HttpServer)
        auth = self.auth(server)
        return auth if await auth.get_tokens() else None

    def auth(self, server: HttpServer) -> UserAuth:
        """It never opens a browser, so a run never waits for one."""
        return OAuthApp(CLIENT, store=self).auth(server.url, user_id=USER)

    async def get(self, key: StoreKey, /) -> str | None:
        value = await self._file.get(key)
        self._note(value)
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        self._note(value)
        return await self._file.compare_and_set(key, expected, value, ttl)

    def _note(self, value: str | None) -> None:
        with suppress(ValueError):  # The store holds other things too.
            if tokens := StoredTokens.model_validate_json(value or "").tokens:
                client = tokens.client.client_secret if tokens.client else None
                found = (tokens.access_token, tokens.refresh_token, client)
                self.secrets.update(filter(None, found))


def can_log_in(server: Server) -> bool:
    """A key that the user has put in the headers is never replaced."""
    return isinstance(server, HttpServer) and "authorization" not in map(str.lower, server.headers)
