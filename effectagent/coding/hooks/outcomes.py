"""Reading what a hook's program decided. What it printed counts, however it ended."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from attrs import frozen

from effectagent.coding.hooks.declaration import CommandHook

MAX_TEXT = 10_000  # Characters of one hook's that reach the model.
_DECISIONS = {"block": "deny", "deny": "deny", "ask": "ask", "approve": "allow", "allow": "allow"}
_OUTPUTS = ("updatedToolOutput", "updatedMCPToolOutput")
_FIELDS = re.compile(r"(?i)decision\W*:|\Wcontinue\W*:|hookSpecificOutput|updated\w*(In|Out)put")
_TRIES = 100  # Places in noisy output where JSON is looked for.
_WITHHELD = "[A hook meant to change this result, but failed. So the result is withheld.]"


@frozen
class Outcome:
    decision: str = ""  # deny, ask, allow, or empty for no opinion.
    reason: str = ""
    context: str = ""  # For the model.
    arguments: Mapping[str, Any] | None = None  # For the tool, in place of the model's.
    output: object = None  # For the model, in place of the tool's.
    stop: str = ""  # Why the whole run must end.
    warning: str = ""  # For the user.


def outcome_of(hook: CommandHook, status: int | str, out: str, err: str) -> Outcome:
    """`status` is the exit code, or what happened in its place."""
    out, reply = out.strip(), dict[str, Any]()
    found = list(_objects(out))
    for each, _ in found:
        specific = each.get("hookSpecificOutput")
        if _decision(reply) != "deny":
            reply |= each | (specific if isinstance(specific, dict) else {})
    written, arguments = _decision(reply), reply.get("updatedInput")
    is_clean = [size for _, size in found] == [len(out)]
    failure = ""
    if status not in (0, 2):
        failure = status if isinstance(status, str) else f"exited {status}: {err.strip()[-500:]}"
    elif not found and (out.startswith("{") or _FIELDS.search(out)):
        failure = "printed invalid JSON"
    elif written not in ("", *_DECISIONS.values()):
        failure = f"gave the decision {written!r:.40}, which is not supported"
    elif arguments is not None and not (is_clean and isinstance(arguments, dict)):
        failure = "must print its updatedInput as an object, and nothing beside the JSON"

    # Amid other text, an object may be one that the model wrote. So it cannot allow anything.
    decision = "" if written == "allow" and not is_clean else written
    reason = _text(reply.get("permissionDecisionReason") or reply.get("reason"))
    if status == 2 or written == "deny":
        decision, reason = "deny", (written == "deny" and reason) or _text(err)
    elif failure:
        decision, reason = "ask" * (hook.event == "PreToolUse"), f"{hook} {failure}"
    output = next((reply[key] for key in _OUTPUTS if reply.get(key) is not None), None)
    if output is None and not found and any(key in out for key in _OUTPUTS):
        output = _WITHHELD
    is_plain = hook.event == "UserPromptSubmit" and not (failure or is_clean or written)
    return Outcome(
        decision,
        reason or "It gave no reason.",
        _text(out if is_plain else reply.get("additionalContext")),
        None if failure else arguments,
        output,
        (_text(reply.get("stopReason")) or "it gave no reason") * (reply.get("continue") is False),
        f"{hook} {failure}" if failure else _text(reply.get("systemMessage")),
    )


def contexts(outcomes: Sequence[Outcome]) -> list[str]:
    return [f"A hook adds: {each.context}" for each in outcomes if each.context]


def objections(outcomes: Sequence[Outcome]) -> str:
    return "\n".join(each.reason for each in outcomes if each.decision == "deny")


def stop_reason(outcomes: Sequence[Outcome]) -> str:
    return next((f"a hook stopped the run: {each.stop}" for each in outcomes if each.stop), "")


def _objects(out: str) -> Iterator[tuple[dict[str, Any], int]]:
    """Each JSON object with its length. A shell's start-up file can print before the hook does."""
    end = 0
    for start in islice(filter(lambda m: m.start() >= end, re.finditer(r'\{\s*["}]', out)), _TRIES):
        try:
            value, end = json.JSONDecoder().raw_decode(out, start.start())
        except (ValueError, RecursionError):
            continue
        if start.start() == 0 or _FIELDS.search(out, start.start(), end):
            yield value, end - start.start()


def _decision(reply: Mapping[str, Any]) -> str:
    words = [str(reply.get(key) or "").lower() for key in ("permissionDecision", "decision")]
    words = [_DECISIONS.get(word, word) for word in words]
    return "deny" if "deny" in words else words[0] or words[1]


def _text(value: object) -> str:
    text = str(value or "").encode(errors="replace").decode().strip()
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}\n[The rest was cut off.]"
