"""Tool search: which tools a request holds, when there are too many to send them all.

The list depends only on what is offered and on what the session has found. So it stays the same
between finds, which keeps the provider's cache, and it is the same after a crash or a summary.

A search scores by BM25 over the stems in a tool's name, description and parameters. A word of the
query also matches, for less, its synonyms, its shortened or longer forms, and its likely spelling.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise

from effectagent import State
from effectagent.domain import StoreError, ToolError, ToolSpec, View
from effectagent.features.mending import mend
from effectagent.features.recall.search import FILLER, MAX_QUERY_TERMS, bm25, damping, stem, terms
from effectagent.kernel import Do, Effect, around, attempt, blocking, effect, service, succeed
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
_WEIGHTS = (3.0, 1.0, 0.4)  # Of a word in the name, the description and the parameters.
_NEAR = 0.6  # What a related word counts for.
_WEAK = 0.3  # A score below this share of the best is no match.
_REQUEST_WORDS = "let mcp need please s tool tools us use using want will"
_FILLER = FILLER.union(_REQUEST_WORDS.split())
# Each line is a set of words that tools' authors use for one thing.
_ALIKE = """
    create add new make made insert open
    delete remove erase drop destroy discard
    get fetch read retrieve show view see load
    list show enumerate all
    search find found lookup query locate
    update edit change modify set rename
    send sent post publish
    run ran execute start launch trigger
    stop cancel abort kill terminate
    write wrote written save store
    copy duplicate clone
    pay paid payment charge
    buy bought purchase order
    refund reimburse
    folder directory dir
    image picture photo screenshot
    email mail
    issue ticket bug
    user person people member
    customer client
    event meeting appointment
    database db sql
    message msg
"""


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
    view, query = context.view, ""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        query = str.strip(json.loads(arguments)["query"])
    if not query:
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
    lines = ["You can now call:"] if loaded else []
    for tool in loaded:
        summary = tool.description.strip().partition("\n")[0][:_SUMMARY]
        lines.append(f"- {tool.name}: {summary}".rstrip(": "))
    lines += [
        f"{t.name} is too large for your context." for t in best if not fitting([t], view.window)
    ]
    if len(matches) > len(best):
        lines.append("More tools match less well. To reach them, search in more exact words.")
    return ToolOutput("\n".join(lines))


def _offer(profile: object, listed: Mapping[str, ToolSpec]) -> Effect[ToolSpec | None]:
    return succeed(FINDER if any(spec.deferrable for spec in listed.values()) else None)


find_tools = Tool(FINDER, _find, offer=_offer)


def rank(query: str, tools: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The tools that match `query`, best first. Of two that score alike, the earlier is first."""
    counts: dict[str, dict[int, float]] = {}  # Of each stem, in each tool that holds it.
    texts = ((tool.name, tool.description, " ".join(_texts_in(tool.parameters))) for tool in tools)
    for weight, column in zip(_WEIGHTS, zip(*texts, strict=True), strict=False):
        fields = [_stems(text) for text in column]
        usual = max(sum(field.total() for field in fields) / len(fields), 1)
        for at, field in enumerate(fields):
            damped = damping(field.total(), usual)
            for root, times in field.items():
                holders = counts.setdefault(root, {})
                holders[at] = holders.get(at, 0) + weight * times / damped
    scores = [0.0] * len(tools)
    for exact, near in _asked(query, counts.keys()):
        matched = {at for root in (exact, *near) for at in counts.get(root, ())}
        for at in matched:
            # A word counts once. A related one is as common as all the forms together, so a rare
            # one gains nothing.
            related = max((counts[root].get(at, 0) for root in near if root != exact), default=0)
            own = counts.get(exact, {})
            score = bm25(own.get(at, 0), len(own), len(tools))
            scores[at] += max(score, _NEAR * bm25(related, len(matched), len(tools)))
    # One plain word names a tool only if it is the whole query.
    words = [word.strip("`'\".:()").casefold() for word in query.replace(",", " ").split()]
    asked = {word for word in words if len(words) == 1 or not word.isalpha()}
    names = (tool.name.casefold() for tool in tools)
    named = {at for at, name in enumerate(names) if asked & {name, name.split("__", 2)[-1]}}
    least = _WEAK * max(scores, default=0)
    found = [at for at, score in enumerate(scores) if score > least or at in named]
    return [tools[at] for at in sorted(found, key=lambda at: (at not in named, -scores[at]))]


def keywords(name: str) -> list[str]:
    """The words of a name or a text that say something."""
    return [word for word in terms(name.replace("_", " ")) if word not in _FILLER]


def _asked(query: str, known: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """For each word of the query, its stem, and the known stems that are related to it."""
    words = list(dict.fromkeys(keywords(query)))[:MAX_QUERY_TERMS]
    for word, root in zip(words, map(stem, words), strict=True):
        near = [other for other in known if _shortens(word, other) or _shortens(other, word)]
        alike = (stems for line in _ALIKE.splitlines() if root in (stems := _stems(line)))
        near += [other for stems in alike for other in stems if other in known]
        yield root, near if near or root in known else get_close_matches(root, known, 1, 0.8)
    for pair in list(pairwise(terms(query)))[:MAX_QUERY_TERMS]:  # "time zone" finds `timezone`.
        if (joined := "".join(pair)) not in words:
            yield stem(joined), []


def _shortens(short: str, long: str) -> bool:
    """As "repo" does "repository"."""
    return len(short) >= 4 and long.startswith(short) and short.isalpha()


def _texts_in(schema: Mapping[str, object]) -> Iterator[str]:
    """The names, descriptions and choices in a schema, at any depth."""
    left: list[object] = [schema]
    while left:
        node = left.pop()
        if isinstance(node, list | tuple):
            left += node
        elif isinstance(node, Mapping):
            left += node.values()
            for key in ("properties", "enum"):
                if isinstance(names := node.get(key), Mapping | list | tuple):
                    yield from (name for name in names if isinstance(name, str))
            if isinstance(description := node.get("description"), str):
                yield description


@lru_cache(maxsize=8192)
def _stems(text: str) -> Counter[str]:
    return Counter(map(stem, keywords(text)))
