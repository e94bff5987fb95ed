"""The layer. All that speaks to a server is imported only when it opens."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from effectagent.backends.keys import is_key
from effectagent.backends.providers.catalog import Config, split
from effectagent.kernel import Effect, Interpreter, Layer, around, provide
from effectagent.lazy import importing
from effectagent.services import Events, Model, Secrets


def providers(
    *,
    base_url: str | None = None,
    base_url_for: str | None = None,
    clients: Mapping[str, Any] | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    timeout: float | None = None,
) -> Layer:
    """A layer that provides `Model` for names of the form PROVIDER/NAME. It needs `Events`.

    Args:
        base_url: The server's address, in place of the provider's own.
        base_url_for: The one provider that `base_url` is for. None means all of them.
        clients: Async openai or anthropic clients of yours, by provider. They are left open.
        settings: More fields for the request's body, by provider or by full model name.
        timeout: Seconds that a reply may make no progress. By default a server may be silent for
            300, or for your client's own limit, and may send only keep-alives for 1,800.
    """
    config = Config(
        base_url,
        base_url_for and split(base_url_for)[0],
        {name.lower(): client for name, client in (clients or {}).items()},
        {split(name): dict(fields) for name, fields in (settings or {}).items()},
        timeout,
    )

    @asynccontextmanager
    async def open_router(events: Events) -> AsyncIterator[Model]:
        with importing():
            from effectagent.backends.providers.router import Router

        router = Router(config, events)
        try:
            yield router
        finally:
            for connection in router.connections.values():
                if connection.variable:
                    await connection.client.close()

    @around(Secrets.known)
    def with_their_keys(inner: Secrets) -> Effect[Sequence[str]]:
        keys = (getattr(client, "api_key", None) for client in config.clients.values())
        return inner.known().map(lambda known: [*known, *filter(is_key, keys)])

    model = provide(Model).owning(open_router)
    return Interpreter(model, with_their_keys) if clients else model
