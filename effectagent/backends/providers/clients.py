"""Making the SDK's client for a preset. This blocks, for as long as the SDK takes to import."""

import functools
import os
import re
import ssl
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from effectagent.backends.providers import catalog
from effectagent.backends.providers.connection import CONNECT_SECONDS, Connection
from effectagent.domain import ModelError
from effectagent.extras import how_to_install
from effectagent.lazy import load

SILENCE_SECONDS = 300.0


@functools.cache
def _certificates(*_variables: str | None) -> Any:
    """Loading them takes 50 ms, which every short run would pay again."""
    return load("httpx2").create_ssl_context()


def connect(provider: str, base_url: str | None, timeout: float | None) -> Connection:
    """A connection with a client of our own, which the layer closes."""
    preset, url = catalog.PRESETS[provider], catalog.address(provider, base_url)
    variable, key = catalog.key(provider, url)
    if preset.needs_key and not key:
        keyless = "" if url == preset.url else " (to anything, if your server checks none)"
        raise ModelError(f"{provider}/ needs a key: set {variable}{keyless}", "auth")
    if not (key.isascii() and key.isprintable()):
        raise ModelError(f"{variable} holds characters that no key has: set it again", "auth")
    sdk = load("anthropic" if preset.api == "messages" else "openai")
    parts = urlsplit(url)
    arguments: dict[str, Any] = {
        "base_url": parts._replace(query="").geturl() or None,
        "default_query": dict(parse_qsl(parts.query)),
        "timeout": sdk.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
    }
    headers: dict[str, Any] = {}
    if provider == "bedrock":
        make, arguments["aws_region"] = sdk.AsyncAnthropicBedrock, _aws_region(key)
    elif provider == "vertex":
        make = sdk.AsyncAnthropicVertex
        arguments |= _vertex(key)
    elif preset.api == "messages":
        make = sdk.AsyncAnthropic
        arguments["auth_token" if variable.endswith("TOKEN") else "api_key"] = key
    else:
        make, arguments["api_key"] = sdk.AsyncOpenAI, key or "none"
        if not catalog.takes_openai_key(provider, url):  # The SDK would send these to anyone.
            ambient = re.findall(r"(?m)^\s*([^:\s]+)\s*:", os.getenv("OPENAI_CUSTOM_HEADERS", ""))
            names = ["OpenAI-Organization", "OpenAI-Project", *ambient]
            headers = {name: sdk.Omit() for name in names if name.lower() != "authorization"}
        headers["Authorization"] = f"Bearer {key}" if key else sdk.Omit()
    try:
        if parts.scheme == "http" and catalog.is_local(url):
            trusted = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # There is no certificate to check.
        else:
            trusted = _certificates(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
        client = make(**arguments, http_client=sdk.DefaultAsyncHttpxClient(verify=trusted))
    except Exception as error:  # A proxy or certificate variable that it cannot use.
        where = catalog.shown(url) if url else f"{provider}/"
        problem = f"cannot set up a client for {where} ({type(error).__name__})"
        raise ModelError(f"{problem}: check the URL, HTTPS_PROXY and SSL_CERT_FILE") from None
    if provider == "bedrock":  # The SDK would take an empty variable for a key.
        client.api_key = key or None
    root = "" if preset.cloud else str(client.base_url).rstrip("/")
    return Connection(client, timeout, variable, key, headers, root)


def _extra(provider: str, module: str) -> Any:
    try:
        return load(module)
    except ImportError:
        raise ModelError(f"{provider}/ needs an extra: {how_to_install(provider)}") from None


def _setting(provider: str, what: str, *variables: str, otherwise: str | None = None) -> str:
    values = (os.getenv(variable, "").strip() for variable in variables)
    if value := next(filter(None, values), otherwise):
        return value
    raise ModelError(f"{provider}/ needs {what}: set {variables[0]}")


def _aws_region(key: str) -> str:
    """With no key, the SDK signs each request with the credentials that boto3 finds."""
    session = _extra("bedrock", "botocore.session")  # It reads Bedrock's streams.
    if not key:
        _extra("bedrock", "boto3")
    try:
        configured = session.Session().get_config_variable("region")
    except Exception as error:
        raise ModelError(f"bedrock/ cannot read the AWS profile: {error}", "auth") from None
    return _setting("bedrock", "a region", "AWS_REGION", otherwise=configured)


def _vertex(key: str) -> dict[str, Any]:
    """With no token, the SDK uses Google's application default credentials."""
    project = _setting("vertex", "a project", "ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")
    region = _setting("vertex", "a region", "CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")
    if not key:
        _extra("vertex", "google.auth.transport.requests")
    return {"access_token": key or None, "project_id": project, "region": region}
