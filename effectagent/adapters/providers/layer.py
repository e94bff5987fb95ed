"""The layer, and what it is told. All that speaks to a server is imported only when it opens."""

from __future__ import annotations

import json
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from attrs import field, frozen

from effectagent.adapters.providers.catalog import PROVIDERS, name_problem, sdk_of, split
from effectagent.kernel import Layer, provide
from effectagent.services import Events, Model

_OURS = {"model", "messages", "input", "system", "instructions", "tools"}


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
        timeout: Seconds that a server may stay silent. By default 300, or your client's own.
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
        from effectagent.adapters.providers.router import Router

        router = Router(config, events)
        try:
            yield router
        finally:
            for connection in router.connections.values():
                if connection.variable:
                    await connection.client.close()

    return provide(Model).owning(open_router)


@frozen
class Config:
    base_url: str | None = field(repr=False)
    base_url_for: str | None
    clients: Mapping[str, Any]
    settings: Mapping[tuple[str, str], Mapping[str, Any]] = field(repr=False)
    timeout: float | None

    def __attrs_post_init__(self) -> None:
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be a number of seconds over 0, not {self.timeout!r}")
        for name, client in self.clients.items():
            if sdk_of(client) not in ("openai", "anthropic"):
                kind = type(client).__name__
                raise TypeError(f"clients[{name!r}] must be an async SDK client, not {kind}")
        for (provider, _), fields in self.settings.items():
            if problem := name_problem(f"{provider}/any", self.known):
                raise ValueError(f"settings: {problem}")
            if taken := _OURS & fields.keys():
                raise ValueError(f"settings for {provider} cannot replace {min(taken)!r}")
            try:
                _ = json.dumps(fields, allow_nan=False, default=dict)
            except (TypeError, ValueError):
                raise ValueError(f"settings for {provider} must be JSON values") from None

    @property
    def known(self) -> list[str]:
        return list(dict.fromkeys([*PROVIDERS, *self.clients]))
