"""The providers that we know, and how a model's name leads to one, its address and its key."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import Literal
from urllib.parse import urlsplit

from attrs import frozen

_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
_ENDPOINT = re.compile(r"/(chat/completions|responses|messages)$")


@frozen
class Preset:
    api: Literal["chat", "responses", "messages"]
    url: str = ""
    keys: tuple[str, ...] = ()  # The variables that may hold its key.
    url_variable: str = ""
    prices: str = ""  # Its id in the price table, if that is not its name.
    needs_key: bool = True
    cloud: bool = False  # The SDK has a client for it, which finds its address and credentials.
    quirks: tuple[str, ...] = ()  # Those of `quirks.QUIRKS` that it need not tell us.
    max_tools: int | None = None
    cache_key: str = ""  # The field, or the x- header, that keeps a session with its cache.
    effort: str = "reasoning_effort"  # Its field in Chat Completions. A dot goes one level down.
    cache_marks: str = ""  # A pattern for the models that cache only what is marked.
    # Many servers hold every reply to an output schema, so that no tool can be called beside it.
    output: Literal["never", "without tools", "always"] = "without tools"
    pdf: Literal["file", "document_url", "image_url"] = "file"  # Its part in Chat Completions.


_chat = partial(Preset, "chat", max_tools=128)  # OpenAI's limit, which gateways to it have too.
_keyed_chat = partial(_chat, cache_key="prompt_cache_key")
_responses = partial(
    Preset, "responses", max_tools=128, cache_key="prompt_cache_key", output="always"
)
_messages = partial(Preset, "messages", output="always")
_cloud = partial(_messages, "", needs_key=False, cloud=True)

PRESETS = {
    "compatible": _chat("", ("COMPATIBLE_API_KEY",), "OPENAI_BASE_URL", needs_key=False),
    "openai": _responses("https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    "anthropic": _messages(
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "ANTHROPIC_BASE_URL",
    ),
    "ollama": Preset(
        "chat", "http://127.0.0.1:11434/v1", ("OLLAMA_API_KEY",), "OLLAMA_HOST", needs_key=False
    ),
    "gemini": _chat(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        prices="google",
        quirks=("narrow schemas",),
        max_tools=512,
        pdf="image_url",
    ),
    "deepseek": _chat("https://api.deepseek.com/v1", ("DEEPSEEK_API_KEY",), output="never"),
    "kimi": _keyed_chat(
        "https://api.moonshot.ai/v1",
        ("MOONSHOT_API_KEY", "KIMI_API_KEY"),
        prices="moonshotai",
        quirks=("narrow schemas",),
    ),
    "openrouter": _keyed_chat(
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        effort="reasoning.effort",
        cache_marks="^~?anthropic/",  # Gemini would count the marked tokens twice.
    ),
    "mistral": _keyed_chat(
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        quirks=("stream_options", "short ids", "answered results"),
        pdf="document_url",
    ),
    "groq": _chat("https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
    "xai": _chat(
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        prices="x-ai",
        max_tools=200,
        cache_key="x-grok-conv-id",
    ),
    "azure": _responses(
        "", ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"), "AZURE_OPENAI_ENDPOINT"
    ),
    "bedrock": _cloud(("AWS_BEARER_TOKEN_BEDROCK",), "ANTHROPIC_BEDROCK_BASE_URL", prices="aws"),
    "vertex": _cloud(
        ("ANTHROPIC_VERTEX_ACCESS_TOKEN",), "ANTHROPIC_VERTEX_BASE_URL", prices="google"
    ),
}
PROVIDERS = tuple(PRESETS)


def split(model: str) -> tuple[str, str]:
    """The provider, and its own name for the model, which may hold slashes."""
    provider, _, name = model.partition("/")
    return provider.strip().lower(), name.strip()


def model_problem(name: str | None, base_url: str | None = None) -> str | None:
    """Why this model cannot be called at this URL, if that can be told without trying."""
    return name_problem(name or "") or _url_problem(split(name or "")[0], base_url)


def name_problem(model: str, own: Collection[str] = ()) -> str | None:
    """`own` names the providers that the user has given clients for."""
    provider, name = split(model)
    known = list(dict.fromkeys([*PROVIDERS, *own]))
    choices = f"the providers are {', '.join(known)}"
    if not model.strip():
        how = "give PROVIDER/NAME, which the CLI takes from --model or EFFECTAGENT_MODEL"
        return f"no model is named: {how}; {choices}"
    if not (provider and name):
        return f"the model {model!r:.80} must be written PROVIDER/NAME; {choices}"
    if provider not in known:
        close = get_close_matches(provider, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else choices
        return f"unknown provider {provider!r:.80}: {hint}"
    return None


def _url_problem(provider: str, base_url: str | None) -> str | None:
    url, preset = _chosen_url(provider, base_url), PRESETS[provider]
    if not url:
        how = f"give --base-url or set {preset.url_variable}"
        return None if preset.cloud else f"{provider}/ needs its server's address: {how}"
    with suppress(ValueError):
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if sound and url.isprintable() and " " not in url:
            return None
    # It is not shown, since there is no telling which part of it is a password.
    source = "the base URL" if base_url else preset.url_variable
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
