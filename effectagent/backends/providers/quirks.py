"""What a server turns out not to take. It says so once, and from then on we do without.

Without this, one image or one sampling setting would get every later request of a session refused.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attrs import evolve

from effectagent.backends.providers.dialect import Dialect
from effectagent.backends.providers.wire import dumps, is_document
from effectagent.domain import AssistantMessage, Message, ModelRequest, ToolSpec, UserMessage
from effectagent.features.refusals import TOO_MANY_PICTURES

_NOT = (
    r"unsupported|not support|n't support|only supported|unknown|unrecognized|unexpected"
    r"|not permitted|not allowed|deprecated|extra"
)
_GO_ON = UserMessage("Continue.")

_OUTPUT = r"(response|text|output).(format|config)|json.(schema|mode)|structured.output|grammar"
_EFFORT = r"effort|output_config(?!.format)|['\"`]reasoning['\"`]|think(ing(?!.? block)| value)"
_SCHEMAS = r"flavored json schema|schema conversion|invalid.{0,20}schema|grammar"

# By name: what a request holds if it could have met the quirk, and all that the refusal says.
QUIRKS: dict[str, tuple[bytes, *tuple[str, ...]]] = {
    "stream_options": (b'"stream_options":', "stream_options|include_usage"),
    "include": (b'"include":[', r"encrypted.content|\binclude\b", _NOT),
    "cache_control": (b'"cache_control":', "cache_control", _NOT),
    "tool_choice": (b'"tool_choice":"none"', "tool_choice"),
    "max_tokens": (b'"max_tokens":', "use .max_completion_tokens"),
    "temperature": (b'"temperature":', "temperature", _NOT),
    "top_p": (b'"top_p":', "top_p", _NOT),
    "alternation": (b'"role":"user"', "must alternate|successive user|after a user turn"),
    "unsigned calls": (b'"tool_calls":', "thought.signature", "missing"),
    "unreasoned calls": (b'"tool_calls":', "reasoning_content", "missing|must be passed"),
    "reasoning fields": (b',"reasoning', r"messages.{0,60}\breasoning(_content)?\b", _NOT),
    "adaptive": (b'"type":"adaptive"', "adaptive"),
    "thoughtless turns": (b'"tool_result"', "must start with a thinking block"),
    "prompt_cache_key": (b'"prompt_cache_key":', "prompt_cache_key"),
    "short ids": (b'"tool_calls":', "tool.call.id", "length of 9|9 char"),
    "answered results": (b'"role":"tool"', "role .user. after role .tool"),
    "narrow schemas": (b'"tools":', _SCHEMAS),
}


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
_AMENDMENTS: tuple[tuple[str, Callable[[Message], Message], str], ...] = (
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


def give_way(dialect: Dialect[Any], request: ModelRequest, said: str, body: bytes) -> str | None:
    """Give up the part of a request that a refusal is about, and say what the user loses by it.

    That may be nothing. None means that the request cannot do without it.
    """

    def says(*patterns: str) -> bool:
        return all(re.search(pattern, said) for pattern in patterns)

    if tools := _blamed(said, request.tools):
        for spec in tools:
            dialect.refuse_tool(spec)
        return ""
    output, effort = dialect.extras(request)
    of_effort = effort and says(_EFFORT, f"{_NOT}|invalid|should be|must be one")
    if output and says(_OUTPUT) and not of_effort:
        dialect.refused.add(dumps(output))
        return "refused to be held to the answer's schema"
    for quirk, (sent, *patterns) in QUIRKS.items():
        if says(*patterns) and quirk not in dialect.quirks and sent in body:
            dialect.learn(quirk)
            return ""
    if of_effort:
        dialect.refused.add(dumps(effort))
        return f"does not take the effort {request.effort!r}"
    pictures = sum(len(getattr(message, "images", ())) for message in request.messages)
    if pictures > 1 and says(TOO_MANY_PICTURES):
        return None  # The loop sheds the oldest, where an amendment would drop them all.
    for pattern, change, loss in _AMENDMENTS:
        if says(pattern) and dialect.amend(request, change):
            return loss
    return None


def _blamed(said: str, tools: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The tools whose definitions a refusal names, by their place or by their name."""
    if not re.search(r"schema|parameters|propert", said):
        return []
    places = re.findall(r"function_declarations\[(\d{1,4})\]", said)
    places = places or re.findall(r"\btools(?:\[|\.|', )(\d{1,4})\b", said)
    names = re.findall(r"(?:function|tool) ['\"`]?([\w-]+)['\"`]?:", said)
    by_name = [spec for spec in tools if spec.name.lower() in names]
    return by_name or [spec for at, spec in enumerate(tools) if str(at) in places]


def fitted(dialect: Dialect[Any], request: ModelRequest) -> tuple[ModelRequest, list[str]]:
    """The request without what this model is known not to take, and what the user loses by it."""
    unfit = dialect.unfit(request.tools)
    losses = [f"cannot be given the tool {name}, as {why}" for name, why in unfit.items()]
    for name in ("temperature", "top_p"):
        if name in dialect.quirks and getattr(request, name) is not None:
            losses.append(f"takes no {name}")
    if unfit:
        request = evolve(request, tools=tuple(t for t in request.tools if t.name not in unfit))
    if "alternation" not in dialect.quirks:
        return request, losses
    messages: list[Message] = []  # With no two turns of one speaker in a row.
    for message in request.messages:
        match messages[-1:], message:
            case [UserMessage(text=text, images=images)], UserMessage():
                messages[-1] = UserMessage(f"{text}\n\n{message.text}", images + message.images)
            case [AssistantMessage()], AssistantMessage():
                messages += (_GO_ON, message)
            case _:
                messages.append(message)
    return evolve(request, messages=messages), losses
