"""Events as JSON, for readers that are not written in Python."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import attrs

from effectagent.domain import Event, Question, Reasoning, ToolCall


def encode_event(event: Event) -> str:
    """Write an event as one line of JSON, to send to a client.

    The object has the event's class as `type`, its `cursor`, and its other fields by name.
    """
    return json.dumps({"type": type(event).__name__, "cursor": event.cursor} | _data(event))


def _data(value: Any) -> Any:
    if isinstance(value, Reasoning):  # It means something only to the provider that made it.
        return None
    if isinstance(value, Mapping):
        return {key: _data(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [_data(each) for each in value]
    if not attrs.has(type(value)):
        return value
    data = _data(attrs.asdict(value, recurse=False))
    if isinstance(value, ToolCall):
        data["arguments"] = json.loads(value.arguments)
    if isinstance(value, Question):
        data |= {"id": value.id, "text": str(value)}
    return {"type": type(value).__name__} | data if isinstance(value, Exception) else data
