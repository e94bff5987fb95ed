"""Working notes: the files, commands and names in play, made with no model call.

A model that has lost an exact name guesses it, or spends a step reading it again. The notes keep
the names that it is most likely to need, and none that it can still see. Of a tool's output they
keep only single names, so no sentence of it can pass for an order.
"""

import json
import math
import re
from collections.abc import Collection, Iterator, Sequence

from attrs import evolve

from effectagent.domain import AssistantMessage, Item, ToolCall, ToolResult, View
from effectagent.domain.log import Notes, Term
from effectagent.rules import Limits, estimate, hide, is_path, text_of, trigger

_HALF_LIFE = 100  # Entries of the log, which is some forty steps.
_USED, _MENTIONED, _SEEN = 1.0, 0.5, 0.25  # In a call, in the model's text, and in a result.
_REMEMBERED = 2  # Terms that are ranked, for each that the budget could show.
_MOST_TOKENS = 8000
_LONGEST, _COMMAND = 200, 120
_WORD = re.compile(r"(?:[~.]{0,2}/)?\w[\w-]*(?:(?:[./]|::)\.?[\w@-]+)*")
_EXACT = re.compile(
    r"(?=.*[^\W\d]).*?(?:\w[_./:]+\w|[a-z][A-Z]|[^\W\d]\d|\d[^\W\d]|\w-\w+-\w)"
).match
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words, so a whole
# sentence would pass for one name. Only a few letters that name a folder or a file are kept.
_UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f]"
_PROSE = re.compile(rf"{_UNSPACED}{{9,}}|{_UNSPACED}+(?!{_UNSPACED}|[0-9_-]*(?:/\w|\.[a-z]))")
_HEADINGS = {"file": "Files:", "command": "Commands:", "name": "Names:"}
_SHARES = {"file": 4, "command": 10, "name": 1}  # Each takes at most one such part of the budget.


def notes_on(view: View, ids: Collection[str], budget: int, *, pruning: bool) -> Notes:
    """Notes of at most `budget` tokens, for when these entries are pruned or summarised."""
    ids, notes = set(ids), view.carried.notes
    history = [  # Without the earlier notes, which stand at the end of one message.
        evolve(item, message=evolve(item.message, text=item.message.text.removesuffix(notes.text)))
        for item in view.history
    ]
    leaving = [item for item in history if item.id in ids and item.shown != "hidden"]
    staying = [hide(i) if i.id in ids else i for i in history if pruning or i.id not in ids]
    visible = "\n".join(text_of(item.message) for item in staying)
    ranked = _ranked(notes, leaving, view.length)[: _REMEMBERED * budget // 4]
    text = _text(ranked, visible, budget, Limits(view).config.offload_before_compact or pruning)
    return Notes(text, tuple(evolve(t, score=float(f"{t.score:.3g}")) for t in ranked), view.length)


def notes_room(view: View, kept: Collection[str]) -> int:
    config = (limits := Limits(view)).config
    usual = min(trigger(view.window, config) // 12, _MOST_TOKENS)
    return limits.budget(kept, config.keep_notes_tokens, usual)


def _ranked(earlier: Notes, leaving: Sequence[Item], position: int) -> list[Term]:
    faded = 0.5 ** ((position - earlier.position) / _HALF_LIFE)
    terms = {(t.kind, t.text): evolve(t, score=t.score * faded) for t in earlier.terms}
    for item in leaving:
        weight = 0.5 ** ((position - item.position) / _HALF_LIFE)
        for term in {(t.kind, t.text): t for t in _terms(item)}.values():
            old = terms.get((term.kind, term.text))
            score = term.score * weight + (old.score if old else 0)
            tools = tuple(dict.fromkeys((*(old.tools if old else ()), *term.tools)))
            terms[term.kind, term.text] = Term(term.kind, term.text, score, term.id, tools)
    # A long term costs more room, but is also harder to guess.
    return sorted(terms.values(), key=lambda t: -t.score / math.sqrt(estimate(t.text) + 1))


def _terms(item: Item) -> Iterator[Term]:
    message = item.message
    if isinstance(message, ToolResult):
        yield from _names(message.text, _SEEN)
    elif isinstance(message, AssistantMessage):
        yield from _names(message.text, _MENTIONED)
        for index, call in enumerate(message.calls, 1):
            yield from _of_call(call, f"t{item.id[1:]}.{index}")


def _of_call(call: ToolCall, result: str) -> Iterator[Term]:
    waiting: list[tuple[str, object]] = [("", json.loads(call.arguments))]
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(key, each) for each in value]
        elif isinstance(value, str) and value.strip():
            if is_path(key, value):
                yield Term("file", value, _USED, result, (call.name,))
            elif key in ("command", "cmd"):
                line = " ".join(value.split())
                if len(line) <= _COMMAND:
                    yield Term("command", line, _USED, result)
            yield from _names(value, _USED)


def _names(text: str, score: float) -> Iterator[Term]:
    """The words that must be spelt exactly: paths, identifiers, hashes and their like."""
    for word in dict.fromkeys(_WORD.findall(text if text.isascii() else _PROSE.sub(" ", text))):
        if 5 < len(word) <= _LONGEST and _EXACT(word):
            yield Term("name", word, score)


def _text(ranked: Sequence[Term], visible: str, budget: int, ids: bool) -> str:
    way_back = " recall(query) finds a name, and recall(id) reads a result." * ids
    text = opening = (
        f"\n\n[Working notes on what has left your context, most used first.{way_back}]"
    )
    left = budget - estimate(opening)
    for kind, heading in _HEADINGS.items():
        room, lines = min(left, budget // _SHARES[kind]), f"\n{heading}"
        spent = estimate(lines)
        for term in (term for term in ranked if term.kind == kind):
            line = _line(term, ids)
            cost = estimate(line)
            if spent + cost <= room and not any(_holds(at, term) for at in (lines, text, visible)):
                lines, spent = lines + line, spent + cost
        if lines != f"\n{heading}":
            text, left = text + lines, left - spent
    return "" if text == opening else text


def _holds(text: str, term: Term) -> bool:
    """As a whole name: `loaf_15` does not show `loaf_1`."""
    if term.text not in text:
        return False
    name = re.escape(term.text)  # It comes first, so that the search skips ahead to it.
    return re.search(rf"{name}(?<!\w{name})(?!\w)", text) is not None


def _line(term: Term, ids: bool) -> str:
    if term.kind == "name":
        return f" {term.text}"
    details = ", ".join([*term.tools, *[f"id {term.id}"] * ids])
    return f"\n{term.text} ({details})" if details else f"\n{term.text}"
