"""One provider's server, reached through its SDK. Everything that goes wrong leaves as a `Fault`.

The SDK authenticates and transports. Its typed parameters and events are not used: they cost
time in proportion to the history, and they hide whether a stream was whole.
"""

import asyncio
import json
import os
import re
import ssl
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from functools import cache, cached_property, partial
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit
from weakref import WeakSet

import anyio
import anyio.lowlevel
from attrs import evolve, field, frozen

from effectagent.backends.providers import catalog
from effectagent.backends.providers.failures import Fault, refusal
from effectagent.backends.providers.wire import Kind, Reader, parse
from effectagent.domain import ContextOverflow, ModelError
from effectagent.extras import how_to_install
from effectagent.lazy import load

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 300.0
_DISCOVERY_SECONDS = 10.0
_MAX_MESSAGE = 500

# For each event loop, the sockets that users' clients opened on it, and what will close them.
_LENT: dict[object, tuple[WeakSet[Any], AsyncGenerator[None, None]]] = {}


async def _close_with_loop(response: Any) -> None:
    """A user's client outlives the loop of a `run_sync`, and would use its sockets in the next."""
    loop = anyio.lowlevel.current_token().native_token

    async def closer() -> AsyncGenerator[None, None]:
        try:
            yield
        finally:  # A loop closes its generators just before it ends.
            for socket in list(_LENT.pop(loop)[0]):
                with suppress(Exception):
                    await anyio.aclose_forcefully(socket)

    if not isinstance(loop, asyncio.AbstractEventLoop):  # Trio's sockets belong to no loop.
        return
    if loop not in _LENT:
        _LENT[loop] = WeakSet(), closer()
        await anext(_LENT[loop][1])
    if socket := response.extensions.get("network_stream"):
        _LENT[loop][0].add(socket)


@frozen
class Connection:
    client: Any
    timeout: float | None = None  # None leaves the client's own.
    variable: str = ""  # Where its key comes from. Empty for a client of the user's.
    key: str = field(default="", repr=False)
    headers: Mapping[str, Any] = field(factory=dict, repr=False)
    root: str = field(default="", repr=False)  # Spares the SDK joining two URLs at each request.

    @cached_property
    def url(self) -> str:
        return catalog.shown(str(self.client.base_url))

    @cached_property
    def host(self) -> str:
        parts = urlsplit(self.url)
        return parts.netloc + ("" if parts.port else ":80" if parts.scheme == "http" else ":443")

    @property
    def plain(self) -> bool:
        """False for Azure's, Bedrock's and the like, which read and rewrite each request."""
        return type(self.client).__name__ in ("AsyncOpenAI", "AsyncAnthropic")

    async def _send(self, send: Any, path: str, seconds: float | None, headers: Any) -> Any:
        import httpx2

        options: dict[str, Any] = {"max_retries": 0, "headers": {**self.headers, **headers}}
        if seconds is not None:
            options["timeout"] = httpx2.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
        response = None
        try:
            return (response := await send(path, cast_to=httpx2.Response, options=options))
        except Exception as error:
            response = getattr(error, "response", None)
            raise
        finally:
            if hasattr(response, "extensions") and not self.variable:
                await _close_with_loop(response)

    async def get(self, path: str, headers: Mapping[str, Any] | None = None) -> Any:
        """What an optional route says, or None. Fails only if no request could succeed."""
        seconds = min(self.timeout or _DISCOVERY_SECONDS, _DISCOVERY_SECONDS)
        try:
            with anyio.move_on_after(2 * seconds):
                response = await self._send(self.client.get, path, seconds, headers or {})
                return parse(response.content)
        except Exception as error:
            fault = self._fault(error, path)
            # A key that is refused here may only lack the right to list models.
            keyless = self.variable and not self.key and path == "/models"
            locked_out = keyless and getattr(error, "status_code", 0) == 401
            if locked_out or fault.error.kind == "unreachable":
                raise fault from None
        return None

    async def post(self, path: str, body: bytes, headers: Any) -> AsyncGenerator[Any, None]:
        """The events of a reply. One that was not streamed comes as `{"whole": reply}`."""
        response, client = None, self.client
        sent: dict[str, Any] = {"content": body} if self.plain else {"body": json.loads(body)}
        try:
            post = partial(client.post, stream=True, **sent)
            response = await self._send(post, self.root + path, self.timeout, headers)
            if "amazon.eventstream" in response.headers.get("content-type", ""):
                stream = load("anthropic").AsyncStream
                async for event in stream(cast_to=object, response=response, client=client):
                    yield event
                return
            reader = Reader(self.fault)
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    for event in reader.feed(chunk):
                        yield event
            for event in reader.end():
                yield event
        except Exception as error:
            raise error if isinstance(error, Fault) else self._fault(error, path) from None
        finally:
            if response is not None and not response.is_closed:
                with anyio.move_on_after(1, shield=True), suppress(Exception):
                    await response.aclose()

    def fault(self, problem: str, kind: Kind) -> Fault:
        return Fault(ModelError(self.line(f"{self.url} {problem}"), kind))

    def refused(self, status: int, body: Any, headers: Mapping[str, str], path: str = "") -> Fault:
        """The server's own words, with where they come from and what to do."""
        fault = refusal(status, body, headers)
        error, lost = fault.error, status in (404, 405)
        advice = "check the model's name and the base URL" if lost else ""
        if error.kind == "auth":
            advice = f"{'check' if self.key else 'set'} {self.variable}"
            advice = advice if self.variable else "check the client's credentials"
        elif error.kind == "quota":
            advice = "check the account's balance and limits"
        what = "reported an error" if status == 200 else f"answered {status}"
        if isinstance(error, ContextOverflow):
            what = "refused the request as too long"
        where = self.url + (path if lost else "")
        words = fault.words = self.line(error.message)
        message = f"{where} {what}{words and ': '}{words}{advice and f' ({advice})'}"
        fault.error = evolve(error, message=message)
        return fault

    def _fault(self, error: BaseException, path: str) -> Fault:
        if hasattr(error, "status_code") and (response := getattr(error, "response", None)):
            body = getattr(error, "body", None)
            return self.refused(response.status_code, body, response.headers, path)
        # By name, since each SDK has its own errors, and a client may sit on httpx or httpx2.
        chain = [error]
        while (cause := chain[-1].__cause__) and cause not in chain:
            chain.append(cause)
        names = {base.__name__ for link in chain for base in type(link).__mro__}
        reason = next(filter(None, map(str, reversed(chain))), type(chain[-1]).__name__)
        nobody = {"GoogleAuthError", "NoCredentialsError", "TokenRetrievalError", "SSOError"}
        if names & nobody or "resolve credentials" in reason:
            problem = f"found no credentials for {self.url}: {reason}"
            return Fault(ModelError(self.line(problem), "auth"))
        if names & {"ConnectError", "ConnectTimeout", "ProxyError"}:
            advice = "check the URL and that the server is running"
            message = f"cannot reach {self.url}: {advice} ({self.line(reason)})"
            return Fault(ModelError(message, "unreachable"))
        if names & {"TimeoutException", "APITimeoutError"}:
            return self.fault("timed out: it sent nothing for too long", "timeout")
        if names & {"RequestError", "APIConnectionError", "OSError"}:
            return self.fault(f"dropped the connection ({reason})", "connection")
        return self.fault(f"could not be called: {type(error).__name__}: {error}", "invalid")

    def line(self, text: str) -> str:
        """One short line, safe for a terminal and a log: servers echo keys."""
        client = self.client
        parts = urlsplit(str(client.base_url))
        secrets = [self.key, unquote(parts.password or ""), *client.default_query.values()]
        names = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")
        secrets += [getattr(client, name, None) for name in names]
        for secret in secrets:
            if isinstance(secret, str) and len(secret) > 5:  # Shorter ones are placeholders.
                for form in (secret, quote(secret), quote(secret, safe=""), quote_plus(secret)):
                    text = text.replace(form, "***")
        text = re.sub(r"\b(Bearer|Basic) [\w.~+/=-]{12,}", r"\1 ***", text[: 4 * _MAX_MESSAGE])
        text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return text if len(text) <= _MAX_MESSAGE else f"{text[:_MAX_MESSAGE]}..."


@cache
def _certificates(*_variables: str | None) -> Any:
    """Loading them takes 50 ms, which every short run would pay again."""
    return load("httpx2").create_ssl_context()


def connect(provider: str, base_url: str | None, timeout: float | None) -> Connection:
    """With a client of our own, which the layer closes. It blocks while the SDK is imported."""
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
