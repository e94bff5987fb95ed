"""Tool search: which tools a request holds, when there are too many to send them all.

The list depends only on what is offered and on what the session has found. So it stays the same
between finds, which keeps the provider's cache, and it is the same after a crash or a summary.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from effectagent.core.session.tokens import estimate, schema_text
from effectagent.domain import ToolCall, ToolSpec, View
from effectagent.domain.finder import FINDER as FINDER
from effectagent.features.mending import mend

MAX_MATCHES = 5  # Of one search.
_REMEMBERED = 1000  # Names of found tools, for each session.
_TOPICS = 12  # Words that say what a server's tools are about.


def shortlist(
    offered: Sequence[ToolSpec], found: Sequence[str], window: int, most: int | None
) -> tuple[ToolSpec, ...]:
    """The tools to send: all of them if they fit, else `FINDER` and what it has found."""
    if FINDER not in offered:
        return tuple(offered)
    tools = tuple(tool for tool in offered if tool != FINDER)
    held = {tool.name: tool for tool in tools if tool.deferrable}
    too_many = most is not None and len(tools) > most
    too_large = _size(tools) > window // 10 and _size(held.values()) > _size([FINDER])
    if not (too_many or too_large):
        return tools
    fixed = (*(tool for tool in tools if not tool.deferrable), FINDER)
    newest = fitting((held[name] for name in reversed(found) if name in held), window)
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


def with_found(found: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """The names that a session has found, with the latest last."""
    return (*(name for name in found if name not in names), *names)[-_REMEMBERED:]


def called_unfound(view: View, calls: Iterable[ToolCall]) -> tuple[str, ...]:
    """A model that knows the name of a tool that is held back need not search for it."""
    loaded = view.briefing.by_name
    if FINDER.name not in loaded or loaded[FINDER.name] != FINDER:
        return ()
    names = (mend(call, loaded).name for call in calls if call.name not in loaded)
    return tuple(dict.fromkeys(name for name in names if name not in loaded))


def finding_part(offered: Iterable[ToolSpec]) -> str:
    """What the system prompt says of the tools that are held back."""
    from effectagent.features.tool_search.ranking import keywords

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
