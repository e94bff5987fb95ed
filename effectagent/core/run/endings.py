"""Exchanges that give neither a call nor an answer: refused, stopped, or with a malformed call."""

from __future__ import annotations

import json
import re
from collections.abc import Collection

from attrs import evolve

from effectagent.core.run.thinking import without_thinking
from effectagent.domain import (
    AssistantMessage,
    ModelRefused,
    Reply,
)

MALFORMED = "Your last reply held a tool call that could not be read, so nothing was run: "
_AGAIN = "Make the call through the tool interface. To only show such text, use a code block."
_LONGEST_REASON = 600

# How models write a call for their server to parse. With a group, it counts only for a real tool.
_MARKUP = re.compile(
    r"<function=[^>\n]{1,80}>\s{0,80}(?:<parameter|\{)"  # Whole, so any name counts.
    r"|<function[=:] ?[\"']?([\w.-]{1,80})"  # Qwen, Llama
    r"|<(?:\w{1,20}:)?(?:invoke|function) name=[\"']([\w.-]{1,80})"  # Claude, MiniMax, Grok
    r"|\bto=functions\.([\w-]{1,80})"  # gpt-oss
    r"|<\|?(?:\w{1,20}:)?(?:tool_calls?|tool-use|function_call|toolcall)\|?>\s{0,80}"  # Hermes, GLM
    r"(?:[\[{]|call:|([\w.-]{1,80}))"
    r"|\A\s{0,80}\[([\w.]{1,80})\((?:\w{1,80}=|\)\])"  # Llama 4, as a list of Python calls
    r"|\bprint\(default_api\.(\w{1,80})\("  # Gemini
    r"|\[TOOL_CALLS\] ?[\w\[]"  # Mistral
    r"|<\|python_tag\|>\S|<\|tool_calls?_(?:section_begin|begin|start)\|>"  # Llama, Kimi, LFM
    r"|<[|\uff5c]{1,2}(?:DSML[|\uff5c]|tool\u2581calls?\u2581begin)",  # DeepSeek
    re.IGNORECASE,
)
# Read from the left, what is quoted as code or is inside a JSON string takes its markup with it.
_QUOTED = r'(?s:```.*?(?:```|\Z)|~~~.*?(?:~~~|\Z))|`[^`\n]*`|(?<![\w\\])"(?:[^"\\\n]|\\.)*+"(?!\w)'
_PARTS = re.compile(f"{_MARKUP.pattern}|(?P<quoted>{_QUOTED})", re.IGNORECASE)
_TOOL_CODE = re.compile(r"```tool_code([^`]*)```")


def _is_bare_call(text: str, tools: Collection[str]) -> bool:
    """Whether the whole text is a call as JSON, as small models write it."""
    text = text.strip().removeprefix("```json").strip("`").strip()
    try:
        value = json.loads(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return False
    call = value[0] if isinstance(value, list) and value else value
    if not (isinstance(call, dict) and str(call.get("name")) in tools):
        return False
    return call.keys() - {"name", "type", "id"} in ({"arguments"}, {"parameters"})


def holds_markup(text: str, tools: Collection[str]) -> bool:
    """Whether the text tries to call a tool. Markup that is quoted does not."""
    if not tools:
        return False
    # A call that it only thought of is none, if an answer follows.
    text = without_thinking(text).strip() or text
    if "```tool_code" in text:  # Gemini's fence for a call, which quotes nothing.
        text = _TOOL_CODE.sub(r"\1", text)
    if _MARKUP.search(text):
        names = {name.lower() for name in tools}
        for found in (part for part in _PARTS.finditer(text) if not part["quoted"]):
            if not found.lastindex or found[found.lastindex].lower().rpartition(".")[2] in names:
                return True
    return '"name"' in text and _is_bare_call(text, tools)


def failure_of(reply: Reply) -> ModelRefused | None:
    """A refusal in words alone is an answer. Any other ends the run at once."""
    message = reply.message
    if reply.finish != "refusal" or (message.text.strip() and not message.calls):
        return None
    words = " ".join(message.text.split())[:_LONGEST_REASON]
    reason = reply.reason or (f'it wrote "{words}"' if words else "it gave no reason")
    problem = f"the model refused, or a filter stopped it: {reason}"
    return ModelRefused(problem, text=message.text)


def as_read(reply: Reply, tools: Collection[str]) -> Reply:
    """The reply, with nothing left in it to run or to answer with if it failed or is malformed.

    A call is never taken from the text, where a tool's output or a quotation may have put it.
    """
    message = reply.message
    if reply.finish == "malformed" or failure_of(reply):
        return evolve(reply, message=AssistantMessage())
    if reply.finish != "refusal" and not message.calls and holds_markup(message.text, tools):
        reason = f"it was written as text: {message.text.strip()}"
        return Reply(AssistantMessage(), reply.usage, "malformed", reason)
    return reply


def correction(reply: Reply) -> str:
    """What to tell a model whose reply was malformed."""
    return f"{MALFORMED}{reply.reason[:_LONGEST_REASON] or 'no reason was given.'}\n{_AGAIN}"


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
