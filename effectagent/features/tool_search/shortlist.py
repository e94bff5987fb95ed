"""Tool search: which tools a request holds, when there are too many to send them all.

The list depends only on what is offered and on what the session has found. So it stays the same
between finds, which keeps the provider's cache, and it is the same after a crash or a summary.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from effectagent import State
from effectagent.domain import Profile, StoreError, ToolError, ToolSpec, View
from effectagent.features.mending import mend
from effectagent.features.tool_search.ranking import keywords, rank
from effectagent.kernel import Do, around, attempt, blocking, effect, service
from effectagent.rules import estimate, schema_text
from effectagent.services import Model, Shortlist, Tool, ToolContext, ToolOutput, Tools

FEW = 64  # Every provider takes this many tools, so none need be asked for its limit.

FINDER = ToolSpec(
    "find_tools",
    "Search the tools that are not loaded yet, and load the best matches so that you can call "
    "them. Say in a few words what you want to do, or give a tool's name.",
    {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    repeatable=True,
    read_only=True,
    named_only=True,
)
FOUND = State("found tools", list[str], default=[], briefing=True)  # The latest comes last.
MAX_MATCHES = 5  # Of one search.
_TOPICS = 12  # Words that say what a server's tools are about.
_SUMMARY = 100  # Characters of a description. The whole of it comes with the tool.


@around(Shortlist.choose)
def holding_back(
    inner: Shortlist, view: View, offered: Sequence[ToolSpec], window: int
) -> Do[Sequence[ToolSpec], StoreError]:
    if FINDER not in (offered := (yield from inner.choose(view, offered, window))):
        return offered
    most, sent = None, view.briefing.by_name
    if len(offered) > FEW or view.profile.context_window is None:
        info = yield from attempt(service(Model).info(view.profile.model))
        most = info.map(lambda known: known.max_tools).value_or(None)
    # A model that knows the name of a tool that is held back need not search for it.
    held = {tool.name for tool in offered if tool.name not in sent} if FINDER.name in sent else ()
    if called := [name for c in view.calls if (name := mend(c.call, sent).name) in held]:
        yield from FOUND.update(view.info.id, lambda names: names + called)
    return shortlist(offered, FOUND.of(view) + called, window, most)


def shortlist(
    offered: Sequence[ToolSpec], found: Sequence[str], window: int, most: int | None
) -> tuple[ToolSpec, ...]:
    """The tools to send: all of them if they fit, else `FINDER` and what it has found."""
    tools = tuple(tool for tool in offered if tool != FINDER)
    held = {tool.name: tool for tool in tools if tool.deferrable}
    too_many = most is not None and len(tools) > most
    too_large = _size(tools) > window // 10 and _size(held.values()) > _size([FINDER])
    if not (too_many or too_large):
        return tools
    fixed = (*(tool for tool in tools if not tool.deferrable), FINDER)
    newest = fitting(
        (held[name] for name in dict.fromkeys(reversed(found)) if name in held), window
    )
    return (*fixed, *reversed(newest[: None if most is None else max(most - len(fixed), 0)]))


def fitting(tools: Iterable[ToolSpec], window: int) -> list[ToolSpec]:
    """Those that fit in a quarter of the window, with the earlier ones served first."""
    kept, room = [], window // 4
    for tool in tools:
        if (size := _size([tool])) <= room:
            kept.append(tool)
            room -= size
    return kept


def _size(tools: Iterable[ToolSpec]) -> int:
    return estimate(schema_text([*tools]))


def finding_part(offered: Iterable[ToolSpec]) -> str:
    """What the system prompt says of the tools that are held back."""
    groups: dict[str, list[str]] = {}
    for tool in offered:
        if tool.deferrable:
            prefix, *parts = tool.name.split("__", 2)
            served = prefix == "mcp" and len(parts) == 2
            title, name = (f"MCP server {parts[0]}", parts[1]) if served else ("Others", tool.name)
            groups.setdefault(title, []).append(name)
    lines = [
        f"You have more tools than are loaded. Use {FINDER.name} to load those that you need, "
        "and search before you say that something cannot be done. They come from:"
    ]
    for title, names in groups.items():
        words = Counter(word for name in names for word in keywords(name) if word.isalpha())
        topics = ", ".join(word for word, _ in words.most_common(_TOPICS))
        lines.append(f"- {title}, with {len(names)}: {topics}".rstrip(": "))
    return "\n".join(lines)


@effect
def _find(arguments: str, context: ToolContext) -> Do[ToolOutput, ToolError | StoreError]:
    view = context.view
    if not (query := _query(arguments)):
        raise ToolError('Invalid arguments: send {"query": "what to do"}.')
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
