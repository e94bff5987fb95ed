"""Calls that a model wrote into its text, in the markup that its server should have parsed."""

from __future__ import annotations

import json
import re
from collections.abc import Collection

from effectagent.rules import without_thinking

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
