"""What can be learned of a model: its limits from its server, and its prices from a table."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from attrs import frozen

from effectagent.backends.providers.catalog import PRESETS, is_local, sdk_of
from effectagent.backends.providers.connection import Connection
from effectagent.backends.providers.wire import count
from effectagent.domain import Usage
from effectagent.lazy import load

# Anthropic, vLLM, OpenRouter and Kimi, Groq, Mistral, Gemini.
_WINDOWS = (
    "max_input_tokens",
    "max_model_len",
    "context_length",
    "context_window",
    "max_context_length",
    "inputTokenLimit",
)
# GPT-5 and its successors set the longest reply aside, but are listed with input plus output.
_INPUTS = (
    (r"gpt-5[\d.]*-chat|gpt-5\.3$", {128_000: 111_616, 400_000: 111_616}),
    (r"gpt-5-pro", {400_000: 128_000}),
    (r"gpt-[5-9]", {400_000: 272_000, 1_000_000: 922_000, 1_050_000: 922_000}),
)


def input_limit(name: str, window: int) -> int:
    """How much of a model's listed window a request may fill."""
    rows = (inputs for pattern, inputs in _INPUTS if re.search(pattern, name.lower()))
    return next(rows, {}).get(window, window)


@frozen
class Limits:
    """0 stands for a limit that is not known."""

    window: int = 0
    output: int = 0
    shared: bool = False  # The reply ends, unannounced, where it fills the window.


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _limits(entry: Any) -> Limits:
    sizes = [_at(entry, "meta", "n_ctx"), *(_at(entry, key) for key in _WINDOWS)]
    return Limits(next(filter(None, map(count, sizes)), 0), count(_at(entry, "max_tokens")))


def _listed(entries: Any, key: str, *names: str) -> Limits:
    entries = entries if isinstance(entries, list) else []
    return _limits(next((entry for entry in entries if _at(entry, key) in names), None))


async def discover(connection: Connection, provider: str, name: str) -> Limits:
    """Ask the server. One that has no such route, or answers with junk, just tells us nothing."""
    if not connection.plain or provider == "azure":  # Azure lists models, not deployments.
        return Limits()
    url, get = connection.url, connection.get
    root = str(connection.client.base_url).rstrip("/").removesuffix("/v1")
    if provider == "ollama":  # Only a loaded model has a window. Its trained one is no guide.
        return _listed(_at(await get(f"{root}/api/ps"), "models"), "name", name, f"{name}:latest")
    if provider == "gemini" and url.endswith("/openai"):
        native = f"{root.removesuffix('/openai')}/models/{quote(name.removeprefix('models/'), '')}"
        key = connection.key or connection.client.api_key
        headers = {"x-goog-api-key": key, "Authorization": load("openai").Omit()}
        return _limits(await get(native, headers))
    if sdk_of(connection.client) == "anthropic":
        limits = _limits(await get(f"/v1/models/{quote(name, '')}"))
    else:
        limits = _listed(_at(await get("/models"), "data"), "id", name)
    if all(url != preset.url for preset in PRESETS.values()):  # Perhaps llama.cpp.
        props = await get(f"{root}/props")
        if window := count(_at(props, "default_generation_settings", "n_ctx")):
            return Limits(window, limits.output, shared=True)
    return limits


@frozen
class Listing:
    """A model's row in the price table, or the lack of one."""

    window: int | None = None
    name: str = ""
    provider: str = ""

    def cost(self, usage: Usage, searches: int = 0) -> float | None:
        from genai_prices import Usage as Counts
        from genai_prices import calc_price

        counts = Counts(
            input_tokens=usage.total - usage.output,
            output_tokens=usage.output,
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write,
            **({"web_searches": searches} if searches else {}),
        )
        with suppress(LookupError, ValueError):
            return float(calc_price(counts, self.name, provider_id=self.provider).total_price)
        return None


def listing(provider: str, name: str, url: str) -> Listing:
    """Look a model up by its host, else its provider, else its name. This blocks at first."""
    if provider == "ollama":
        return Listing()
    prices = load("genai_prices")
    is_vendor = provider in PRESETS and provider != "compatible"
    known = (PRESETS[provider].prices or provider) if is_vendor else None
    hints: list[dict[str, Any]] = [{"provider_api_url": url}, {"provider_id": known}]
    for hint in hints[is_local(url) :]:  # Comparing a host with every provider's takes a while.
        with suppress(LookupError, ValueError):
            row = prices.calc_price(prices.Usage(input_tokens=1000), name, **hint)
            # Some rows have no prices yet, which is not the same as free.
            priced = row.total_price or name.endswith(":free")
            return Listing(row.model.context_window, name if priced else "", row.provider.id)
    return Listing()
