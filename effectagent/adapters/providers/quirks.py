"""What a server turns out not to take. It says so once, and from then on we do without.

Without this, one image or one sampling setting would get every later request of a session refused.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from attrs import evolve, frozen

from effectagent.domain import AssistantMessage, Message, ModelRequest, UserMessage

_NOT = (
    r"unsupported|not support|n't support|only supported|unknown|unrecognized|unexpected"
    r"|not permitted|not allowed|deprecated|extra"
)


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
    Quirk(
        "images",
        b"base64",
        ("image|multimodal", f"{_NOT}|no endpoints|not a multi"),
        "takes no images",
    ),
    Quirk("alternation", b'"role":"user"', ("must alternate|successive user",)),
    Quirk("unsigned calls", b'"tool_calls":', ("thought.signature", "missing")),
    Quirk("unreasoned calls", b'"tool_calls":', ("reasoning_content", "missing|must be passed")),
)

_STALE = r"signature|encrypted.content|thinking.? block|reasoning_(content|details)|type .reasoning"


def stale(said: str) -> bool:
    """Whether the server no longer accepts some reasoning data, as after a change of account."""
    return re.search(_STALE, said) is not None


def met(said: str, body: bytes, known: Collection[str]) -> Quirk | None:
    """The quirk that explains this refusal of this request."""
    for quirk in QUIRKS:
        told = all(re.search(pattern, said) for pattern in quirk.said)
        if told and quirk.name not in known and quirk.sent in body:
            return quirk
    return None


def losses(request: ModelRequest, known: Collection[str]) -> list[str]:
    """What this request asks for that will be left out."""
    asked = {"temperature": request.temperature, "top_p": request.top_p, "images": True}
    return [q.warning for q in QUIRKS if q.name in known and asked.get(q.name) is not None]


def adapted(request: ModelRequest, known: Collection[str]) -> ModelRequest:
    """The request with its messages as this server takes them."""
    if "images" not in known and "alternation" not in known:
        return request
    messages: list[Message] = []
    for message in request.messages:
        if "images" in known and not isinstance(message, AssistantMessage) and message.images:
            note = "[An image was left out: this model takes none.]"
            message = evolve(message, text=f"{message.text}\n{note}".lstrip(), images=())
        last = messages[-1] if messages and "alternation" in known else None
        if isinstance(last, UserMessage) and isinstance(message, UserMessage):
            messages[-1] = UserMessage(
                f"{last.text}\n\n{message.text}", last.images + message.images
            )
        else:
            messages.append(message)
    return evolve(request, messages=messages)
