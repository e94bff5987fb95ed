"""What the providers' layer is told, checked when the layer is made."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from attrs import field, frozen

from effectagent.backends.providers.catalog import PROVIDERS, name_problem, sdk_of

_OURS = {"model", "messages", "input", "system", "instructions", "tools"}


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
