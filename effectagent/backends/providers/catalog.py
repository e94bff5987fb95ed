"""How a model's name leads to a provider, an address and a key."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import urlsplit

from attrs import field, frozen

from effectagent.backends.providers.presets import PRESETS, Preset

PROVIDERS = tuple(PRESETS)

_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
_ENDPOINT = re.compile(r"/(chat/completions|responses|messages)$")
_OURS = {"model", "messages", "input", "system", "instructions", "tools"}


@frozen
class Config:
    """What the providers' layer is told, checked when the layer is made."""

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


def split(model: str) -> tuple[str, str]:
    """The provider, and its own name for the model, which may hold slashes."""
    provider, _, name = model.partition("/")
    return provider.strip().lower(), name.strip()


def model_problem(name: str | None, base_url: str | None = None) -> str | None:
    """Why this model cannot be called at this URL, if that can be told without trying."""
    return name_problem(name or "", PROVIDERS) or _url_problem(split(name or "")[0], base_url)


def name_problem(model: str, known: Collection[str]) -> str | None:
    provider, name = split(model)
    choices = f"the providers are {', '.join(known)}"
    if not model.strip():
        how = "give PROVIDER/NAME, which the CLI takes from --model or EFFECTAGENT_MODEL"
        return f"no model is named: {how}; {choices}"
    if not (provider and name):
        return f"the model {model!r:.80} must be written PROVIDER/NAME; {choices}"
    if provider not in known:
        from difflib import get_close_matches

        close = get_close_matches(provider, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else choices
        return f"unknown provider {provider!r:.80}: {hint}"
    return None


def _url_problem(provider: str, base_url: str | None) -> str | None:
    url = _chosen_url(provider, base_url)
    if not url:
        how = f"give --base-url or set {PRESETS[provider].url_variable}"
        return None if PRESETS[provider].cloud else f"{provider}/ needs its server's address: {how}"
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if sound and url.isprintable() and " " not in url:
        return None
    # It is not shown, since there is no telling which part of it is a password.
    source = "the base URL" if base_url else PRESETS[provider].url_variable
    return f"{source} is not a valid http(s) URL: write it like http://localhost:8080/v1"


def _chosen_url(provider: str, base_url: str | None) -> str:
    preset = PRESETS[provider]
    if base_url:
        return base_url.strip()
    url = os.environ.get(preset.url_variable, "").strip()
    if url and provider == "ollama" and "://" not in url:  # OLLAMA_HOST is HOST or HOST:PORT.
        host = url.rstrip("/") if re.search(r":\d+/?$", url) else f"{url.rstrip('/')}:11434"
        return f"http://127.0.0.1{host}" if host[0] == ":" else f"http://{host}"
    return url or preset.url


def address(provider: str, base_url: str | None) -> str:
    """The base URL in the form that the provider's SDK wants."""
    parts = urlsplit(_chosen_url(provider, base_url))
    path, exact = _ENDPOINT.subn("", parts.path.rstrip("/"))
    if provider == "vertex":
        path = path or (parts.netloc and "/v1")
    elif PRESETS[provider].api == "messages":
        path = path.removesuffix("/v1")
    elif provider == "azure" and (not path or "/openai/" in f"{path}/"):
        # The portal shows the older addresses, which name a deployment and a version.
        path = f"{path}/".partition("/openai/")[0].rstrip("/") + "/openai/v1"
        parts = parts._replace(query=re.sub(r"(^|&)api-version=[^&]*", "", parts.query).lstrip("&"))
    elif not (path or exact):
        path = "/v1"
    return parts._replace(path=path, fragment="").geturl()


def habits(provider: str, url: str) -> Preset:
    """The row that tells how this server behaves. Under any other name, its host may tell."""
    if provider in PRESETS and provider != "compatible":
        return PRESETS[provider]
    host = urlsplit(url).netloc
    hosted = (preset for preset in PRESETS.values() if urlsplit(preset.url).netloc == host)
    return next(hosted, PRESETS["compatible"])


def shown(url: str) -> str:
    """The URL with no user, password or query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")


def is_local(url: str) -> bool:
    return _LOOPBACK.fullmatch(urlsplit(url).hostname or "") is not None


def takes_openai_key(provider: str, url: str) -> bool:
    """Whether the user's OPENAI_ variables are meant for this server."""
    if provider != "compatible":
        return provider == "openai"
    paired = [PRESETS["openai"].url]
    if not _url_problem("openai", None):
        paired.append(_chosen_url("openai", None))
    return is_local(url) or any(urlsplit(url)[:2] == urlsplit(p)[:2] for p in paired)


def key(provider: str, url: str) -> tuple[str, str]:
    """The variable that holds the key, or should, and the key."""
    variables = PRESETS[provider].keys
    if takes_openai_key(provider, url):
        variables += ("OPENAI_API_KEY",)
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            return variable, value
    return variables[0], ""


def sdk_of(client: object) -> str | None:
    """The SDK whose async client this is."""
    bases = (base for base in type(client).__mro__ if base.__name__ == "AsyncAPIClient")
    return next((base.__module__.partition(".")[0] for base in bases), None)
