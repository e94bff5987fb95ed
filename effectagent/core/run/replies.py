"""Making a reply safe to store and send back, whatever the model wrote."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import msgspec
from attrs import evolve

from effectagent.core.run.permissions import verdict
from effectagent.domain import (
    Access,
    AssistantMessage,
    Message,
    ModelRefused,
    Reply,
    ToolCall,
    ToolResult,
    UserMessage,
    View,
)
from effectagent.domain.history import Messages, Said
from effectagent.domain.log import Ended, Entry, Nudged, Replied, Returned, Sound
from effectagent.kernel import Do, service
from effectagent.services import Mending

MAX_CALLS = 1000  # Of one reply.
_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
_SAFE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}").fullmatch
_CUT_OFF = "Not run: your reply hit the output limit, or was cut short. Send it in smaller parts."


def call_key(reply: int, index: int) -> str:
    return f"{reply}.{index}"


def result_id(key: str) -> str:
    return f"t{key}"


def refusal(key: str, call: ToolCall, text: str) -> dict[str, Entry]:
    """The entry for a call that gets an error instead of a run."""
    return {result_id(key): Returned(key, ToolResult(call.id, call.name, text, is_error=True))}


def entries_for(view: View, reply: Reply, *, wrap_up: bool = False) -> Do[dict[str, Entry]]:
    """The reply with unique ids and valid arguments, and a result for each call beyond repair."""
    number = view.replies + 1
    if len(reply.message.calls) > MAX_CALLS:
        reply = evolve(
            reply, finish="malformed", reason=f"it made over {MAX_CALLS:,} calls at once"
        )
    if reply.finish != "stop" or not reply.message.calls:
        if (failure := failure_of(reply)) or reply.finish == "malformed":
            reply = evolve(reply, message=AssistantMessage())  # Nothing in it may run, or answer.
        elif reply.finish != "refusal" and not reply.message.calls:
            reply = yield from service(Mending).read(reply, view.briefing.by_name)
        stored = {f"a{number}": Replied(reply, view.length, wrap_up)}
        if failure:
            return {**stored, f"end{view.length}": Ended(evolve(failure, session=view.info.id))}
        if reply.finish == "malformed" and not wrap_up:
            why = reply.reason[:_LONGEST_REASON] or "no reason was given."
            return Sound({**stored, f"n{view.length}": Nudged(f"{MALFORMED}{why}\n{_AGAIN}")})
    written = () if wrap_up else reply.message.calls
    if len(written) == 1 and reply.finish == "stop" and _is_sound(view, written[0]):
        starts = starts_at_once(view, written[0].name)
        return Sound({f"a{number}": Replied(reply, view.length, wrap_up, starts)})
    calls: dict[str, ToolCall] = {}
    refusals: dict[str, Entry] = {}
    for index, call in enumerate(written, 1):
        call = yield from service(Mending).mend(call, view.briefing.by_name)
        id, spare = call.id, index
        while not _SAFE_ID(id) or id in calls or view.history.has_call(id):
            id, spare = f"call_{number}_{spare}", spare + 1
        name, arguments, problem = call.name, call.arguments.strip() and call.arguments, ""
        if reason := arguments and json_problem(arguments):
            problem = f"Not run: the arguments are {reason}. You sent: {arguments[:200]}"
            arguments = ""
        if reply.finish == "length":  # Even a whole call may be half of what was meant.
            problem = _CUT_OFF
        if not _SAFE_NAME(name):
            name, problem = "unknown", f"There is no tool named {name[:100]!r}."
        if problem or not arguments or id != call.id:
            call = ToolCall(id, name, arguments or "{}")
        calls[id] = call
        if problem:
            refusals |= refusal(call_key(number, index), call, problem)
    if (mended := tuple(calls.values())) != reply.message.calls:
        reply = evolve(reply, message=evolve(reply.message, calls=mended))
    starts = len(mended) == 1 and not refusals and starts_at_once(view, mended[0].name)
    return Sound({f"a{number}": Replied(reply, view.length, wrap_up, starts), **refusals})


def _is_sound(view: View, call: ToolCall) -> bool:
    """Whether the call can be stored just as it was written."""
    spec = view.briefing.by_name.get(call.name)
    if spec is None or not (_SAFE_NAME(call.name) and _SAFE_ID(call.id)):
        return False
    return is_plain(call.arguments, spec.parameters) and not view.history.has_call(call.id)


def starts_at_once(view: View, tool: str) -> bool:
    """Whether the call can be marked with its reply, since nobody has to be asked first."""
    spec = view.briefing.by_name.get(tool)
    if spec is None or spec.guarded or view.unsure:
        return False
    access = Access(tool, family=spec.family) if any(view.profile.rules) else None
    return access is None or verdict(view.profile.rules, access) == "allow"


def is_plain(text: str, schema: Mapping[str, Any]) -> bool:
    """Whether these arguments are one flat object with known keys, as nearly all are."""
    if "[" in text or text.rfind("{") != 0:
        return False
    try:
        value = msgspec.json.decode(text)  # It is quick, and refuses whatever a provider would.
    except (ValueError, msgspec.MsgspecError):
        return False
    return isinstance(takes := schema.get("properties"), dict) and value.keys() <= takes.keys()


MALFORMED = "Your last reply held a tool call that could not be read, so nothing was run: "
_AGAIN = "Make the call through the tool interface. To only show such text, use a code block."
_LONGEST_REASON = 600


def failure_of(reply: Reply) -> ModelRefused | None:
    """A refusal in words alone is an answer. Any other ends the run at once."""
    message = reply.message
    if reply.finish != "refusal" or (message.text.strip() and not message.calls):
        return None
    words = " ".join(message.text.split())[:_LONGEST_REASON]
    reason = reply.reason or (f'it wrote "{words}"' if words else "it gave no reason")
    problem = f"the model refused, or a filter stopped it: {reason}"
    return ModelRefused(problem, text=message.text)


def warning_for(reply: Reply) -> str:
    """What the user should know of how a reply with no call ended, if anything."""
    told = f" ({reply.reason[:_LONGEST_REASON]})" if reply.reason else ""
    if reply.finish == "malformed":
        return f"the model's tool call could not be read, and was not run{told}"
    if reply.finish == "stop":
        return told and f"the answer ended for an unknown reason, and may be cut short{told}"
    if reply.finish == "refusal":
        return f"a refusal or a filter cut the answer short{told}"
    return f"{'the provider' if told else 'the output limit'} cut the answer short{told}"


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_decode = json.JSONDecoder(parse_constant=_refuse).decode


def json_problem(arguments: str) -> str | None:
    """Why these arguments are not a JSON object, if they are not."""
    try:
        return None if isinstance(_decode(arguments), dict) else "not a JSON object"
    except (ValueError, RecursionError) as error:
        return f"not valid JSON ({error})"


def history_problem(messages: Sequence[Message], then: Sequence[Message] = ()) -> str | None:
    """Say why a provider would refuse `messages` and `then`, or give None if it would take them."""
    if not (first := messages or then) or not isinstance(first[0], UserMessage):
        return "the first message is not the user's"
    said = messages._values if isinstance(messages, Messages) else Said()
    start = said.checked if said.checked <= len(messages) else 0  # Each turn checks what is new.
    seen: set[str] = set()
    unanswered: set[str] = set()
    for number, message in enumerate([*messages[start:], *then], start + 1):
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
                if call.id in seen or said.calls.get(call.id, start) < start:
                    return f"message {number} repeats the call id {call.id!r}"
                if problem := json_problem(call.arguments):
                    return f"the arguments of {call.id!r} are {problem}"
                seen.add(call.id)
                unanswered.add(call.id)
        if not unanswered and number <= len(messages):
            said.checked = number
    if unanswered:
        return f"the call {min(unanswered)!r} is not answered at once"
    last = (then or messages)[-1]
    return "the last message is the model's" if isinstance(last, AssistantMessage) else None
