"""What a server turns out not to take. It says so once, and from then on we do without.

Without this, one image or one sampling setting would get every later request of a session refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial

from attrs import evolve, frozen

from effectagent.backends.providers.wire import is_document
from effectagent.domain import AssistantMessage, Message, ModelRequest, ToolSpec, UserMessage

_NOT = (
    r"unsupported|not support|n't support|only supported|unknown|unrecognized|unexpected"
    r"|not permitted|not allowed|deprecated|extra"
)
_GO_ON = UserMessage("Continue.")


@frozen
class Quirk:
    name: str
    sent: bytes  # In a request that could have met it.
    said: tuple[str, ...]  # All in the refusal.
    warning: str = ""  # If the user loses something by it.


QUIRKS = (
    Quirk("stream_options", b'"stream_options":', ("stream_options|include_usage",)),
    Quirk("include", b'"include":[', (r"encrypted.content|\binclude\b", _NOT)),
    Quirk("cache_control", b'"cache_control":', ("cache_control", _NOT)),
    Quirk("tool_choice", b'"tool_choice":"none"', ("tool_choice",)),
    Quirk("max_tokens", b'"max_tokens":', ("use .max_completion_tokens",)),
    Quirk("temperature", b'"temperature":', ("temperature", _NOT), "takes no temperature"),
    Quirk("top_p", b'"top_p":', ("top_p", _NOT), "takes no top_p"),
    Quirk("alternation", b'"role":"user"', ("must alternate|successive user|after a user turn",)),
    Quirk("unsigned calls", b'"tool_calls":', ("thought.signature", "missing")),
    Quirk("unreasoned calls", b'"tool_calls":', ("reasoning_content", "missing|must be passed")),
    Quirk("reasoning fields", b',"reasoning', (r"messages.{0,60}\breasoning(_content)?\b", _NOT)),
    Quirk("adaptive", b'"type":"adaptive"', ("adaptive",)),
    Quirk("thoughtless turns", b'"tool_result"', ("must start with a thinking block",)),
    Quirk("prompt_cache_key", b'"prompt_cache_key":', ("prompt_cache_key",)),
    Quirk("short ids", b'"tool_calls":', ("tool.call.id", "length of 9|9 char")),
    Quirk("answered results", b'"role":"tool"', ("role .user. after role .tool",)),
    Quirk(
        "narrow schemas",
        b'"tools":',
        (r"flavored json schema|schema conversion|invalid.{0,20}schema|grammar",),
    ),
)


def _without(documents: bool, message: Message) -> Message:
    """The message with a note in place of its documents, or of its pictures."""
    if isinstance(message, AssistantMessage):
        return message
    kept = tuple(image for image in message.images if is_document(image) != documents)
    if len(kept) == len(message.images):
        return message
    what = "A document" if documents else "An image"
    note = f"[{what} was left out: the model's server refused it.]"
    return evolve(message, text=f"{message.text}\n{note}".lstrip(), images=kept)


def _unreasoned(message: Message) -> Message:
    if isinstance(message, AssistantMessage) and message.reasoning:
        return evolve(message, reasoning=None)
    return message


_NO_DOCUMENTS = partial(_without, True)
_NO_MEDIA = r"image|multimodal|content.? must be a string"
_NO_FILES = (
    r"pdf|\bdocument(_url)?\b|(?<!image.)(\b|input_)file(\b|_data)|content(\S*\.| part )type"
)

# A refusal that may be about these messages alone, so other sessions give up nothing: what it
# says, what to change in each message, and what to tell the user.
AMENDMENTS: tuple[tuple[str, Callable[[Message], Message], str], ...] = (
    (_NO_FILES, _NO_DOCUMENTS, "refused a document"),
    (_NO_MEDIA, partial(_without, False), "refused an image"),
    (_NO_MEDIA, _NO_DOCUMENTS, "refused a document"),
    # Reasoning goes stale in ways that we cannot foresee, as with a change of account.
    (
        r"signature|encrypted.content|thinking.? block|reasoning_|type .reasoning|thinkchunk"
        r"|server_tool_use|srvtoolu_|encrypted_index|web_search_call|\bws_",
        _unreasoned,
        "",
    ),
)


def met(said: str, body: bytes, known: Collection[str]) -> Quirk | None:
    """The quirk that explains this refusal of this request."""
    for quirk in QUIRKS:
        told = all(re.search(pattern, said) for pattern in quirk.said)
        if told and quirk.name not in known and quirk.sent in body:
            return quirk
    return None


def about_output(said: str) -> bool:
    """Whether a refusal is about the schema of the answer."""
    words = r"(response|text|output).(format|config)|json.(schema|mode)|structured.output|grammar"
    return re.search(words, said) is not None


def about_effort(said: str) -> bool:
    words = r"effort|output_config(?!.format)|['\"`]reasoning['\"`]|thinking(?!.? block)"
    return bool(re.search(words, said) and re.search(f"{_NOT}|invalid|should be|must be one", said))


def blamed(said: str, tools: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The tools whose definitions a refusal names, by their place or by their name."""
    if not re.search(r"schema|parameters|propert", said):
        return []
    places = re.findall(r"function_declarations\[(\d{1,4})\]", said)
    places = places or re.findall(r"\btools(?:\[|\.|', )(\d{1,4})\b", said)
    names = re.findall(r"(?:function|tool) ['\"`]?([\w-]+)['\"`]?:", said)
    by_name = [spec for spec in tools if spec.name.lower() in names]
    return by_name or [spec for at, spec in enumerate(tools) if str(at) in places]


def losses(request: ModelRequest, known: Collection[str]) -> list[str]:
    """What this request asks for that will be left out."""
    asked = {"temperature": request.temperature, "top_p": request.top_p}
    return [q.warning for q in QUIRKS if q.name in known and asked.get(q.name) is not None]


def adapted(request: ModelRequest, known: Collection[str]) -> ModelRequest:
    """The request with no two turns of one speaker in a row, if this server insists."""
    if "alternation" not in known:
        return request
    messages: list[Message] = []
    for message in request.messages:
        last = messages[-1] if messages else None
        if isinstance(last, UserMessage) and isinstance(message, UserMessage):
            messages[-1] = UserMessage(
                f"{last.text}\n\n{message.text}", last.images + message.images
            )
        elif isinstance(last, AssistantMessage) and isinstance(message, AssistantMessage):
            messages += (_GO_ON, message)
        else:
            messages.append(message)
    return evolve(request, messages=messages)
