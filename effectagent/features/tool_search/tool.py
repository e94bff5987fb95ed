"""`find_tools`, which the toolbox offers whenever it has tools that can be held back."""

from __future__ import annotations

import json
from collections.abc import Mapping

from effectagent.domain import Profile, StoreError, ToolError, ToolSpec
from effectagent.features.tool_search.shortlist import (
    FINDER,
    FOUND,
    MAX_MATCHES,
    fitting,
)
from effectagent.kernel import Do, blocking, effect, fail, service
from effectagent.services import Tool, ToolContext, ToolOutput, Tools

_SUMMARY = 100  # Characters of a description. The whole of it comes with the tool.


@effect
def _find(arguments: str, context: ToolContext) -> Do[ToolOutput, ToolError | StoreError]:
    from effectagent.features.tool_search.ranking import rank

    view = context.view
    if not (query := _query(arguments)):
        return (yield from fail(ToolError('Invalid arguments: send {"query": "what to do"}.')))
    # Only what this agent is offered can be found, so a denied tool is never listed.
    held = [tool for tool in (yield from service(Tools).offer(view.profile)) if tool.deferrable]
    if not (matches := (yield from blocking(lambda: rank(query, held)))):
        return ToolOutput("No tool matches. Try other words, or the name of a server.")
    best = matches[:MAX_MATCHES]
    loaded = fitting(best, view.window)
    # The best comes last, since the latest finds are the last to be dropped.
    if new := [tool.name for tool in loaded[::-1] if tool.name not in view.briefing.by_name]:
        yield from FOUND.update(view.info.id, lambda names: names + new)
    lines = ["You can now call:", *map(_line, loaded)] if loaded else []
    lines += [
        f"{t.name} is too large for your context." for t in best if not fitting([t], view.window)
    ]
    if len(matches) > len(best):
        lines.append("More tools match less well. To reach them, search in more exact words.")
    return ToolOutput("\n".join(lines))


def _query(arguments: str) -> str:
    try:
        query = json.loads(arguments)["query"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    return query.strip() if isinstance(query, str) else ""


def _line(tool: ToolSpec) -> str:
    summary = tool.description.strip().partition("\n")[0][:_SUMMARY]
    return f"- {tool.name}: {summary}".rstrip(": ")


@effect
def _offer(profile: Profile, listed: Mapping[str, ToolSpec]) -> ToolSpec | None:
    return FINDER if any(spec.deferrable for spec in listed.values()) else None


find_tools = Tool(FINDER, _find, offer=_offer)
