"""Making a reply safe to store and send back, whatever the model wrote."""

from __future__ import annotations

import itertools
import re

from attrs import evolve

from effectagent.domain import Reply, ToolCall, ToolResult, View
from effectagent.domain.log import Entry, Replied, Returned
from effectagent.rules.validity import json_problem

_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
_SAFE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}").fullmatch
_CUT_OFF = "Not run: your reply hit the output limit inside this call. Send it in smaller parts."


def call_key(reply: int, index: int) -> str:
    return f"{reply}.{index}"


def result_id(key: str) -> str:
    return f"t{key}"


def refusal(key: str, call: ToolCall, text: str) -> dict[str, Entry]:
    """The entry for a call that gets an error instead of a run."""
    return {result_id(key): Returned(key, ToolResult(call.id, call.name, text, is_error=True))}


def entries_for(view: View, reply: Reply, *, wrap_up: bool = False) -> dict[str, Entry]:
    """The reply with unique ids and valid arguments, and a result for each call beyond repair."""
    number = view.replies + 1
    written = () if wrap_up else reply.message.calls
    calls: dict[str, ToolCall] = {}
    refusals: dict[str, Entry] = {}
    for index, call in enumerate(written, 1):
        id, arguments = call.id, call.arguments if call.arguments.strip() else "{}"
        spare = (f"call_{number}_{n}" for n in itertools.count(index))
        while not _SAFE_ID(id) or id in calls or view.history.has_call(id):
            id = next(spare)
        problem = None
        if reason := json_problem(arguments):
            problem = f"Not run: the arguments are {reason}. You sent: {arguments[:200]}"
            arguments = "{}"
        if reply.finish == "length" and (problem or index == len(written)):
            problem = _CUT_OFF
        name = call.name if _SAFE_NAME(call.name) else "unknown"
        if name != call.name:
            problem = f"There is no tool named {call.name[:100]!r}."
        if (id, name, arguments) != (call.id, call.name, call.arguments):
            call = ToolCall(id, name, arguments)
        calls[id] = call
        if problem:
            refusals |= refusal(call_key(number, index), call, problem)
    if (mended := tuple(calls.values())) != reply.message.calls:
        reply = evolve(reply, message=evolve(reply.message, calls=mended))
    return {f"a{number}": Replied(reply, view.length, wrap_up), **refusals}
