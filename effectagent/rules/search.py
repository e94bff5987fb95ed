"""What `recall` searches, and by which terms. Every store indexes the same ones."""

from __future__ import annotations

import re
import unicodedata

from effectagent.domain import AssistantMessage, ToolResult
from effectagent.domain.log import Entry
from effectagent.rules.fold import message_of
from effectagent.rules.tokens import text_of

MAX_QUERY_TERMS = 64
_MAX_TERM = 100
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: words are not set apart by spaces.
_DENSE = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = rf"([{_DENSE}]+)|[^\W{_DENSE}]+"  # Slow to compile, so not done at import.
_PART = re.compile(r"\d+|[A-Z]+(?![^\W\d_A-Z])|[^\W\d_][^\W\d_A-Z]*")


def terms(text: str) -> list[str]:
    """Words, the parts of identifiers, and single characters and pairs in scripts like Chinese."""
    found: list[str] = []
    for match in re.finditer(_WORD, unicodedata.normalize("NFKC", text)):
        word = match[0]
        if match[1]:
            found += [*word, *(word[i : i + 2] for i in range(len(word) - 1))]
            continue
        found.append(word.casefold()[:_MAX_TERM])
        if not (word.isdigit() or (word.isalpha() and word[1:].islower())):
            parts = _PART.findall(word[:_MAX_TERM])
            found += [part.casefold() for part in parts if part != word]
    return found


def query_terms(query: str) -> list[str]:
    return list(dict.fromkeys(terms(query)))[:MAX_QUERY_TERMS]


def searchable(entry: Entry) -> str:
    """An entry's text. Earlier recalls are left out: they would match every repeated query."""
    message = message_of(entry)
    if message is None or (isinstance(message, ToolResult) and message.name == "recall"):
        return ""
    if isinstance(message, AssistantMessage):
        calls = tuple(call for call in message.calls if call.name != "recall")
        message = AssistantMessage(message.text, calls)
    return text_of(message)


def locate(text: str, query: str) -> tuple[bool, int]:
    """Whether `text` holds the query as written, and where it matches best."""
    literal = re.escape(query.strip())
    for pattern in (rf"(?<![^\W{_DENSE}]){literal}(?![^\W{_DENSE}])", literal):
        if found := re.search(pattern, text, re.IGNORECASE):
            return pattern != literal, found.start()
    folded = text.lower()
    counts = [(folded.count(term), -len(term), term) for term in query_terms(query)]
    rarest = min((count for count in counts if count[0]), default=None)
    return False, folded.find(rarest[2]) if rarest else 0
