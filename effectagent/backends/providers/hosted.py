"""Tools that a provider runs itself, such as web search."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from effectagent.backends.rules.builtin import MUTATING
from effectagent.core.run.permissions import verdict
from effectagent.domain import Access, Profile, Source, ToolError, ToolSpec, Warned
from effectagent.features.function_tools.function import check_name
from effectagent.kernel import Do, effect, fail, service
from effectagent.services import Events, Tool

_READY: Mapping[str, Mapping[str, Any]] = {
    "web_search": {
        "responses": {"type": "web_search"},
        "messages": {"type": "web_search_20250305"},
    }
}
_READERS = {"web_search": "websearch", "web_fetch": "webfetch"}  # With Claude Code's names.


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
    ready = _READY.get(check_name(name), {})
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
