"""The demo's model: no language model, but rules that react to what the request holds.

Like a real model it remembers nothing between calls. It writes notes in its replies, and its
summaries keep them, so the survey comes out whole only if compaction works. They leave out the
user's order, as a real summary may, so it is obeyed only if the runtime carries it.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections import Counter

from effectagent.domain import ModelRequest, ToolCall, ToolResult, UserMessage
from effectagent.testing.models import Line, call

ORDER = "From now on, put {} in the title of every report."
SURVEY = "Survey this folder."
FOLLOW_UP = "That is no longer in your context, so look it up: how does this file start? "
_FILES, _LINES = 4, 120
_ORDER = re.compile(f"^{ORDER.format('(.+)')}$", re.MULTILINE)
_NOTE = re.compile(r"^Note: (.*)$", re.MULTILINE)
_QUEUE = re.compile(r"^To read: (\[.*\])$", re.MULTILINE)


def survey(request: ModelRequest) -> Line:
    last = request.messages[-1]
    if request.purpose != "turn":
        return _summarise(
            "\n".join(m.text for m in request.messages if not isinstance(m, ToolResult))
        )
    if request.source.depth:
        return _explore(request)
    if isinstance(last, UserMessage) and _ORDER.fullmatch(last.text):
        return "Understood."
    if isinstance(last, UserMessage) and last.text.startswith(FOLLOW_UP):
        made = call("read", path=last.text.removeprefix(FOLLOW_UP), limit=_LINES)
        return call("recall", query=made.arguments)
    if isinstance(last, ToolResult) and last.name == "recall":
        return _look_up(last)
    said = "\n".join(m.text for m in request.messages if not isinstance(m, ToolResult))
    queues = _QUEUE.findall(said)
    if not isinstance(last, ToolResult) and not queues:
        return ["To read: []", call("glob", pattern="./{*,*/*}")]  # A huge tree takes no longer.
    queue: list[str] = json.loads(queues[-1])
    note = ""
    if isinstance(last, ToolResult):
        note, queue = _react(last, queue)
    if isinstance(last, ToolResult) and last.name == "task":
        title = " ".join(["Survey", *_ORDER.findall(said)[:1]])
        notes = dict.fromkeys([*_NOTE.findall(said), note])
        return f"{title}:\n" + "\n".join(f"- {each}" for each in notes)
    if queue:
        step = call("read", path=queue[0], limit=_LINES)
    else:
        step = call("task", agent="explore", prompt="Count the TODOs at the top level.")
    return [
        f"Note: {note}\n" * bool(note),
        f"To read: {json.dumps(queue, ensure_ascii=False)}",
        step,
    ]


def _react(result: ToolResult, queue: list[str]) -> tuple[str, list[str]]:
    """A note on a result, and what is then left to read."""
    lines = [row for row in result.text.splitlines() if not row.startswith("[")]
    partial = "[" in (row[:1] for row in result.text.splitlines())
    if result.name == "task":
        return f"the explore subagent says: {lines[0]}", queue
    if result.name == "glob":
        if result.is_error:
            return "the files could not be listed", []
        if not lines or lines == ["No files match."]:
            return "there are no files to read", []
        kinds = Counter(posixpath.splitext(path)[1] or "no extension" for path in lines)
        common = ", ".join(f"{kind} ({count})" for kind, count in kinds.most_common(3))
        lines.sort(key=lambda p: ("readme" not in p.lower(), p.count("/"), p.startswith(".")))
        count = (
            f"{'over ' * partial}{len(lines)} file{'s' * (len(lines) > 1)} in the top two levels"
        )
        return f"{count}, mostly {common}", [path for path in lines if len(path) < 60][:_FILES]
    rows = [row.split("\t", 1) for row in lines if re.match(r"\d+\t", row)]
    if result.is_error or not rows:
        return f"{queue[0]} has no text to read", queue[1:]
    first = next((text.strip() for _, text in rows if re.search(r"\w", text)), "")
    size = f"{'over ' * ('[More follows' in result.text)}{rows[-1][0]} line{'s' * (len(rows) > 1)}"
    return f"{queue[0]}, {size}: {first[:50]}", queue[1:]


def _explore(request: ModelRequest) -> Line:
    last = request.messages[-1]
    if not isinstance(last, ToolResult):
        return call("grep", pattern=r"\b(TODO|FIXME)\b", glob="./*")
    if last.is_error:
        return "the search failed"
    places = re.findall(r"^(.+?:\d+):", last.text, re.MULTILINE)
    more = "at least " * ("\n[" in last.text)
    return f"{more}{len(places)} TODO or FIXME markers at the top level" + "".join(
        f", first at {p}" for p in places[:1]
    )


def _look_up(result: ToolResult) -> str | ToolCall:
    if found := re.match(r'\[id="a(\d+)"', result.text):  # The call. Its result comes next.
        return call("recall", id=f"t{found[1]}.1")
    return f"From the stored log: {result.text.partition(chr(10))[0][:200]}"


def _summarise(transcript: str) -> str:
    notes = [f"Note: {note}" for note in dict.fromkeys(_NOTE.findall(transcript))]
    return "\n".join([*notes, f"To read: {['[]', *_QUEUE.findall(transcript)][-1]}"])
