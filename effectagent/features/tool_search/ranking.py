"""Ranking tools for a query in plain words, with no model call.

The score is BM25 over the stems in a tool's name, description and parameters. A word of the query
also matches, for less, its synonyms, its shortened or longer forms, and its likely spelling.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise

from effectagent.domain import ToolSpec
from effectagent.features.recall.search import FILLER, MAX_QUERY_TERMS, bm25, damping, terms
from effectagent.features.recall.search import stem as _stem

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


def rank(query: str, tools: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The tools that match `query`, best first. Of two that score alike, the earlier is first."""
    fields = [_fields(tool) for tool in tools]
    lengths = [max(sum(f[at].total() for f in fields) / (len(tools) or 1), 1) for at in range(3)]
    holders: dict[str, list[int]] = {}
    for at, each in enumerate(fields):
        for stem in {stem for counts in each for stem in counts}:
            holders.setdefault(stem, []).append(at)
    scores = [0.0] * len(tools)
    for forms in _asked(query, holders.keys()):
        matched = {at for stem in forms for at in holders[stem]}
        best: dict[int, float] = {}  # A word counts once, however many of its forms match.
        for stem, share in forms.items():
            # A related word is as common as all the forms together, so a rare one gains nothing.
            count = len(holders[stem]) if share == 1 else len(matched)
            for at in holders[stem]:
                score = share * bm25(_count(stem, fields[at], lengths), count, len(tools))
                best[at] = max(best.get(at, 0), score)
        for at, score in best.items():
            scores[at] += score
    named = _named(query, tools)
    least = _WEAK * max(scores, default=0)
    found = [at for at, score in enumerate(scores) if score > least or at in named]
    return [tools[at] for at in sorted(found, key=lambda at: (at not in named, -scores[at]))]


def keywords(name: str) -> list[str]:
    """The words of a name or a text that say something."""
    return [word for word in terms(name.replace("_", " ")) if word not in _FILLER]


def _named(query: str, tools: Sequence[ToolSpec]) -> set[int]:
    """The tools that the query names. One plain word is a name only if it is the whole query."""
    words = [word.strip("`'\".:()").casefold() for word in query.replace(",", " ").split()]
    names = {word for word in words if len(words) == 1 or not word.isalpha()}
    return {
        at
        for at, tool in enumerate(tools)
        if names & {tool.name.casefold(), tool.name.casefold().split("__", 2)[-1]}
    }


def _count(stem: str, fields: Sequence[Counter[str]], lengths: Sequence[float]) -> float:
    return sum(
        weight * counts[stem] / damping(counts.total(), usual)
        for weight, counts, usual in zip(_WEIGHTS, fields, lengths, strict=True)
    )


def _asked(query: str, known: Collection[str]) -> Iterator[Mapping[str, float]]:
    """For each word of the query, the known stems that it stands for, and how surely."""
    words = list(dict.fromkeys(keywords(query)))[:MAX_QUERY_TERMS]
    for word in words:
        stem = _stem(word)
        near = [other for other in known if _shortens(word, other) or _shortens(other, word)]
        near += [
            other for alike in _synonyms() if stem in alike for other in alike if other in known
        ]
        if stem not in known and not near:
            near = get_close_matches(stem, known, 1, 0.8)
        yield dict.fromkeys(near, _NEAR) | ({stem: 1} if stem in known else {})
    for pair in list(pairwise(terms(query)))[:MAX_QUERY_TERMS]:  # "time zone" finds `timezone`.
        if (joined := "".join(pair)) not in words and _stem(joined) in known:
            yield {_stem(joined): 1}


def _shortens(short: str, long: str) -> bool:
    """As "repo" does "repository"."""
    return len(short) >= 4 and long.startswith(short) and short.isalpha()


@lru_cache(maxsize=1)
def _synonyms() -> list[list[str]]:
    return [[_stem(word) for word in line.split()] for line in _ALIKE.splitlines()]


def _fields(tool: ToolSpec) -> tuple[Counter[str], ...]:
    parameters = " ".join(_parameter_texts(tool.parameters))
    return _stems(tool.name), _stems(tool.description), _stems(parameters)


def _parameter_texts(schema: Mapping[str, object]) -> Iterator[str]:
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
    return Counter(map(_stem, keywords(text)))
