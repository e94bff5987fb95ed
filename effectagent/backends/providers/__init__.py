"""Real models, named PROVIDER/NAME. All that speaks to a server is imported only when used."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from effectagent.backends.keys import is_key
from effectagent.backends.providers import catalog
from effectagent.backends.providers.catalog import PROVIDERS, model_problem, split
from effectagent.backends.rules.builtin import MUTATING
from effectagent.core.run.permissions import verdict
from effectagent.domain import Access, Profile, Source, ToolError, ToolSpec, Warned
from effectagent.features.function_tools.function import check_name
from effectagent.kernel import Do, Interpreter, Layer, around, effect, fail, provide, service
from effectagent.lazy import importing
from effectagent.services import Events, Model, Secrets, Tool

__all__ = ["PROVIDERS", "model_problem", "provider_tool", "providers"]

_SEARCH = {"responses": {"type": "web_search"}, "messages": {"type": "web_search_20250305"}}
_OURS = {"model", "messages", "input", "system", "instructions", "tools"}  # Not for settings.
_READERS = {"web_search": "websearch", "web_fetch": "webfetch"}  # With Claude Code's names.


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
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds over 0, not {timeout!r}")
    urls = dict.fromkeys(PROVIDERS if base_url_for is None else [split(base_url_for)[0]], base_url)
    own = {name.lower(): client for name, client in (clients or {}).items()}
    for name, client in own.items():
        if catalog.sdk_of(client) not in ("openai", "anthropic"):
            kind = type(client).__name__
            raise TypeError(f"clients[{name!r}] must be an async SDK client, not {kind}")
    extras = {split(name): dict(fields) for name, fields in (settings or {}).items()}
    for (provider, _), fields in extras.items():
        if problem := catalog.name_problem(f"{provider}/any", own):
            raise ValueError(f"settings: {problem}")
        if taken := _OURS & fields.keys():
            raise ValueError(f"settings for {provider} cannot replace {min(taken)!r}")
        try:
            _ = json.dumps(fields, allow_nan=False, default=dict)
        except (TypeError, ValueError):
            raise ValueError(f"settings for {provider} must be JSON values") from None

    def open_router(events: Events) -> AbstractAsyncContextManager[Model]:
        with importing():
            from effectagent.backends.providers.router import Router
        return aclosing(Router(events, urls, own, extras, timeout))

    @around(Secrets.known)
    def with_their_keys(inner: Secrets) -> Do[Sequence[str]]:
        keys = (getattr(client, "api_key", None) for client in own.values())
        return [*(yield from inner.known()), *filter(is_key, keys)]

    model = provide(Model).owning(open_router)
    return Interpreter(model, with_their_keys) if clients else model


def provider_tool(
    name: str,
    /,
    *,
    responses: Mapping[str, Any] | None = None,
    messages: Mapping[str, Any] | None = None,
) -> Tool:
    """Make a tool that the provider runs on its own servers, as in `provider_tool("web_search")`.

    Its calls cannot be judged one by one, so it is offered only if the rules allow all of them.
    If you give a definition for one API alone, a model on the other does not get the tool.

    Args:
        name: What rules call it. "web_search" needs no definition, and takes further fields.
        responses: Its entry among the `tools` of OpenAI's Responses API.
        messages: Its entry among the `tools` of Anthropic's Messages API.
    """
    ready = _SEARCH if check_name(name) == "web_search" else {}
    given = {"responses": responses, "messages": messages}
    hosted = {api: {**ready.get(api, {}), **own} for api, own in given.items() if own is not None}
    if not (hosted := hosted or dict(ready)) or not all("type" in own for own in hosted.values()):
        raise ValueError(f'{name} needs its definition, as in responses={{"type": "file_search"}}')
    family = _READERS.get(name, MUTATING)
    spec = ToolSpec(
        name,
        "The provider runs this tool.",
        {"type": "object", "properties": {}},
        read_only=name in _READERS,
        family=family,
        hosted=json.loads(json.dumps(hosted, allow_nan=False)),
    )

    @effect
    def offer(profile: Profile, listed: Mapping[str, ToolSpec]) -> Do[ToolSpec | None]:
        action = verdict(profile.rules, Access(name, family=family)) if name in listed else "deny"
        if action == "ask":
            problem = f"{name} is not offered: a rule asks first, and its provider would not wait"
            yield from service(Events).emit(Warned(Source(agent=profile.name), problem))
        return spec if action == "allow" else None

    return Tool(spec, lambda *_: fail(ToolError(f"Only the provider can run {name}.")), offer=offer)
