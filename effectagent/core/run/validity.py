"""What every provider demands of a request."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NoReturn

from effectagent.domain import AssistantMessage, Message, ToolResult, UserMessage


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_decode = json.JSONDecoder(parse_constant=_refuse).decode


def json_problem(arguments: str) -> str | None:
    """Why these arguments are not a JSON object, if they are not."""
    try:
        return None if isinstance(_decode(arguments), dict) else "not a JSON object"
    except (ValueError, RecursionError) as error:
        return f"not valid JSON ({error})"


def history_problem(messages: Sequence[Message]) -> str | None:
    """Say why a provider would refuse these messages, or give None if it would take them."""
    if not messages or not isinstance(messages[0], UserMessage):
        return "the first message is not the user's"
    seen: set[str] = set()
    unanswered: set[str] = set()
    for number, message in enumerate(messages, 1):
        parts = message.calls if isinstance(message, AssistantMessage) else message.images
        if not (message.text.strip() or parts):
            return f"message {number} is empty"
        if isinstance(message, ToolResult):
            if message.call_id not in unanswered:
                return f"message {number} answers {message.call_id!r}, which is no open call"
            unanswered.remove(message.call_id)
        elif unanswered:
            break
        elif isinstance(message, AssistantMessage):
            for call in message.calls:
                if call.id in seen:
                    return f"message {number} repeats the call id {call.id!r}"
                if problem := json_problem(call.arguments):
                    return f"the arguments of {call.id!r} are {problem}"
                seen.add(call.id)
                unanswered.add(call.id)
    if unanswered:
        return f"the call {min(unanswered)!r} is not answered at once"
    return "the last message is the model's" if isinstance(messages[-1], AssistantMessage) else None
