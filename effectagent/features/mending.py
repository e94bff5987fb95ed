"""Forgiving a model's habits in a call, where there is only one thing that it can have meant.

Whatever has no single reading is left as it is, and gets the usual error.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from attrs import evolve

from effectagent.domain import AssistantMessage, Reply, ToolCall, ToolSpec
from effectagent.kernel import Effect, succeed
from effectagent.rules import without_thinking

_Schema: TypeAlias = Mapping[str, Any]

_MAX_NAME = 300
_MAX_DEPTH = 32
_MAX_COPIES = 4
_KINDS: dict[type, str] = {list: "array", dict: "object"}
_NAMESPACE = re.compile(r"\A(?:functions?|tools?|default_api)[.:]")
_TRAILER = re.compile(r"(?:<\|.*|:\d+|\(\s*\))\Z", re.DOTALL)
_HALF = re.compile(r"\\u[dD][89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..)\\u[dD][c-fC-F]")
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# What models learnt to call our parameters in other products.
_SPELLINGS = {
    "path": "file_path filename file",
    "old": "old_string old_str old_text",
    "new": "new_string new_str new_text",
    "all": "replace_all",
    "content": "contents file_text",
    "command": "cmd",
    "agent": "subagent_type",
    "glob": "include",
    "ignore_case": "-i case_insensitive",
    "context": "-C -A -B context_lines",
    "name": "skill",
    "items": "todos",
    "text": "content",
    "background": "run_in_background",
}
_TOOLS = {"todowrite": "todo", "agent": "task"}
_VALUES = {"in_progress": "active", "completed": "done"}
_ANY = object()
# What other products' tools take and ours can do without, beside the parameters that mark ours.
_NEEDLESS: tuple[tuple[set[str], dict[str, tuple[object, ...]]], ...] = (
    ({"command"}, {"description": (_ANY,), "runinbackground": (False,)}),
    (
        {"pattern", "glob", "ignore_case"},
        {"n": (True,), "multiline": (False,), "outputmode": ("content", "files_with_matches")},
    ),
    ({"text", "status"}, {"activeform": (_ANY,)}),
)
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


def folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


_OURS = {folded(other): ours for ours, others in _SPELLINGS.items() for other in others.split()}


class Forgiving:
    """The default `Mending`."""

    def read(self, reply: Reply, tools: Mapping[str, ToolSpec]) -> Effect[Reply]:
        """A call is never taken from the text, where a tool's output may have put it."""
        if holds_markup(text := reply.message.text, tools):
            reason = f"it was written as text: {text.strip()}"
            reply = Reply(AssistantMessage(), reply.usage, "malformed", reason)
        return succeed(reply)

    def mend(self, call: ToolCall, tools: Mapping[str, ToolSpec]) -> Effect[ToolCall]:
        return succeed(mend(call, tools))


def mend(call: ToolCall, specs: Mapping[str, ToolSpec]) -> ToolCall:
    """The call that the model meant. It is `call` itself if that needs no mending."""
    name = call.name if call.name in specs else _name(call.name, specs)
    # A tool that is held back for a search has no schema here yet.
    arguments = _arguments(call.arguments, specs[name].parameters if name in specs else {})
    if name == call.name and arguments is call.arguments:
        return call
    return evolve(call, name=name, arguments=arguments)


def _name(written: str, specs: Mapping[str, ToolSpec]) -> str:
    if len(written) > _MAX_NAME:
        return written
    bare = _NAMESPACE.sub("", _TRAILER.sub("", written.strip()).strip())
    half = bare[: len(bare) // 2]
    for text in (bare, half) if half * 2 == bare else (bare,):  # A stream may repeat the name.
        for key in (str, str.lower, folded):
            if found := [name for name in specs if key(name) == key(text)]:
                return found[0] if len(found) == 1 else bare
    ours = _TOOLS.get(folded(bare), "")
    return ours if ours in specs else bare


def _arguments(text: str, schema: _Schema) -> str:
    written = value = loaded(text)
    if written is None and (fenced := _FENCE.fullmatch(text.strip())):
        value = loaded(fenced[1])
    if value is None:
        value = _repeated(text)
    if isinstance(value, str):  # It was encoded twice.
        value = loaded(value)
    if not isinstance(value, dict):
        return text
    if _HALF.search(text):  # Half an emoji is no JSON to a strict reader. `ToolCall` replaces it.
        written = None
    mended = _fitted(value, schema, schema, 0)
    return text if mended == written else json.dumps(mended, ensure_ascii=False)


def loaded(text: str, otherwise: object = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


def _repeated(text: str) -> Any:
    """The one object in `{}{"a": 1}` or `{"a": 1}{"a": 1}`, as some gateways stream arguments."""
    values, rest = list[Any](), text.strip()
    with suppress(ValueError, RecursionError):
        while rest and len(values) < _MAX_COPIES:
            value, end = json.JSONDecoder().raw_decode(rest)
            values, rest = [*values, value], rest[end:].lstrip()
    meant = [value for value in values if value != {}] or values
    alike = len({json.dumps(value, sort_keys=True) for value in meant}) == 1
    return meant[0] if alike and not rest else None


def _fitted(value: Any, schema: object, root: _Schema, depth: int) -> Any:
    """`value`, brought nearer to what the schema asks for."""
    if isinstance(value, str) and value in _VALUES and isinstance(schema, Mapping):
        known = choices if isinstance(choices := schema.get("enum"), list) else []
        return _VALUES[value] if _VALUES[value] in known and value not in known else value
    nested = value.lstrip()[:1] in ("[", "{") if isinstance(value, str) else type(value) in _KINDS
    if not nested or depth > _MAX_DEPTH:
        return value
    options = list(_options(schema, root, set()))
    if isinstance(value, str):
        inner = None if any(_admits(option, "string") for option in options) else loaded(value)
        if inner is None or not any(_admits(option, _KINDS[type(inner)]) for option in options):
            return value
        value = inner
    fitting = [option for option in options if _admits(option, _KINDS[type(value)])]
    if len(fitting) != 1:
        return value
    if isinstance(value, list):
        return [_fitted(item, fitting[0].get("items"), root, depth + 1) for item in value]
    takes = fitting[0].get("properties")
    if not isinstance(takes, Mapping):
        return value
    if fitting[0].get("additionalProperties") in (None, False):  # Else any key may be meant.
        value = _renamed(value, takes)
    return {key: _fitted(item, takes.get(key), root, depth + 1) for key, item in value.items()}


def _options(schema: object, root: _Schema, seen: set[str]) -> Iterator[_Schema]:
    """The plain schemas that `schema` is a choice between. One that we cannot read admits all."""
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(reference := schema.get("$ref"), str):
        is_new = reference.startswith("#") and reference not in seen and len(seen) < _MAX_DEPTH
        seen.add(reference)
        target: Any = root if is_new else None
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        yield from _options(target, root, seen)
    elif isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        for choice in choices:
            yield from _options(choice, root, seen)
    else:
        yield schema


def _admits(schema: _Schema, kind: str) -> bool:
    kinds = schema.get("type", kind)
    return kinds == kind or (isinstance(kinds, list) and kind in kinds)


def _renamed(given: dict[str, Any], takes: _Schema) -> dict[str, Any]:
    mended = {key: value for key, value in given.items() if key in takes}
    needless = [others for marks, others in _NEEDLESS if marks <= takes.keys()]
    for key, value in given.items():
        if key in takes:
            continue
        meant = [name for name in takes if folded(name) == folded(key)]
        meant = meant or [name for name in takes if name == _OURS.get(folded(key))]
        idle = [each for others in needless for each in others.get(folded(key), ())]
        if not meant and (_ANY in idle or value in idle):  # The model gets all that it asked for.
            continue
        if len(meant) != 1 or mended.setdefault(meant[0], value) != value:
            mended[key] = value
    return mended


def _is_bare_call(text: str, tools: Collection[str]) -> bool:
    """Whether the whole text is a call as JSON, as small models write it."""
    value = loaded(text.strip().removeprefix("```json").strip("`").strip())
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
