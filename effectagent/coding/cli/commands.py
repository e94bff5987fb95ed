"""What goes into a prompt: its slash command, its `@file` mentions, piped input and pictures."""

from __future__ import annotations

import json
import os
import re
import select
import stat
import sys
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice, takewhile
from pathlib import Path

from attrs import astuple, evolve, frozen
from returns.result import Failure

from effectagent import Agent, run_sync
from effectagent.backends.local.attachments import attached as message_with
from effectagent.backends.local.commands import (
    Command,
    called,
    discover_commands,
    find,
    skill_commands,
)
from effectagent.backends.local.decoding import decode, is_unicode
from effectagent.backends.mcp.layer import mcp_commands
from effectagent.coding.cli.output import note, stop
from effectagent.coding.cli.project import ADVICE
from effectagent.coding.settings.layer import FORBIDDEN
from effectagent.domain import (
    Answer,
    AssistantMessage,
    Image,
    ModelError,
    ModelRequest,
    Reply,
    RunError,
    Source,
    ToolCall,
    ToolError,
    UserMessage,
    View,
    Warned,
)
from effectagent.domain.log import Replied
from effectagent.kernel import Do, around, blocking, catch, effect, fail, service
from effectagent.services import Events, Files, Model, Sessions, Store

MAX_MENTIONS = 50  # Files that one message has read.
_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,500})"|([^\s"]{1,500}))')
_events = service(Events)
_MAX_PIPED = 50 << 20
_SILENCE = 3.0  # Seconds. A program that starts us may leave a pipe open, and never write to it.


class Unobeyed(RunError):
    """A command has a guard that cannot be obeyed."""


@effect
def available(folder: Path) -> Do[Mapping[str, Command]]:
    """Every command by name. The files are read each time, so a new one works at once."""
    files = yield from blocking(
        lambda: skill_commands(folder) | discover_commands(folder, lambda *_: None)
    )
    return {**(yield from mcp_commands()), **files}


@effect
def ask(
    agent: Agent,
    folder: Path,
    text: str,
    *,
    session: str | None,
    images: Sequence[Image] = (),
    subagent: str | None = None,
    attached: str = "",
) -> Do[Answer, RunError]:
    """`Agent.ask`, with a command replaced by its prompt. Any other text goes as it is.

    `attached` follows the prompt, and is never taken for a command's arguments.
    """
    warnings: Sequence[str] = ()
    if call := called(text):
        name, arguments = call
        commands = yield from available(folder)
        if command := find(commands, name):
            if command.refusal and "ignore_unobeyed" not in agent.labels:
                yield from fail(Unobeyed(f"{command.refusal}. {ADVICE}"))
            if command.forbids:
                forbids = json.dumps([astuple(rule) for rule in command.forbids])
                agent = evolve(agent, labels={**agent.labels, FORBIDDEN: forbids})
            text = yield from command.expand(arguments)
            subagent, warnings = subagent or command.subagent, command.warnings
        else:
            warnings = [f"{unknown(name, commands)}, so it is sent as it is"]
    for warning in warnings:
        yield from _events.emit(Warned(Source(), warning))
    text += attached and f"\n\n{attached}"
    return (yield from agent.ask(text, session=session, files=images, subagent=subagent))


@around(Model.complete)
def reading_mentions(inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
    """Open the reply to `@file` with a call of `read`, so that rules, hooks and limits all hold."""
    fresh = takewhile(lambda message: isinstance(message, UserMessage), reversed(request.messages))
    mentioned = any("@" in message.text for message in fresh) and not request.source.depth
    if mentioned and request.purpose == "turn" and request.allow_calls:
        looking = service(Sessions).view(request.source.session)
        view = yield from looking.alt(lambda error: ModelError(str(error)))
        paths = (yield from _mentions(view)) if "read" in view.briefing.by_name else []
        calls = [
            ToolCall(f"read_{view.replies}_{n}", "read", json.dumps({"path": path}))
            for n, path in enumerate(paths[:MAX_MENTIONS])
        ]
        if calls:
            return Reply(AssistantMessage("", tuple(calls)))
    return (yield from inner.complete(request))


def _mentions(view: View) -> Do[list[str]]:
    """The files that the user has named since the model last spoke."""
    fresh = takewhile(lambda item: isinstance(item.message, UserMessage), reversed(view.history))
    text = "\n".join(item.message.text for item in [*fresh][::-1] if item.id in view.requests)
    names = (quoted or bare.rstrip(".,;:!?)'") for quoted, bare in _MENTION.findall(text))
    found = []
    for name in islice(filter(None, dict.fromkeys(names)), 20 * MAX_MENTIONS):
        at = yield from catch(ToolError)(service(Files).locate(name))
        if not isinstance(at, ToolError) and at.kind in ("file", "folder"):
            found.append(name)
    return found


@frozen(auto_exc=False)
class CutOff(RunError):
    text: str = ""  # As far as it came.


@effect
def whole(answer: Answer) -> Do[Answer, RunError]:
    """Fail if the answer was cut off, so that no script takes a part of it for all."""
    view = yield from service(Sessions).view(answer.session)
    id = next((item.id for item in reversed(view.history) if item.is_reply), "")
    last = yield from service(Store).get(answer.session, id)
    if last and isinstance(last.entry, Replied) and last.entry.reply.finish != "stop":
        problem = "the answer was cut off or refused: ask for the rest with --continue"
        return (yield from fail(CutOff(problem, text=answer.text)))
    return answer


def unknown(name: str, commands: Iterable[str]) -> str:
    near = "".join(f" (did you mean /{each}?)" for each in get_close_matches(name, commands, 1))
    return f"no command is named /{name}{near}"


def piped() -> str:
    """All of standard input. Exits with a usage error if it is not text."""
    data = sys.stdin.buffer.read(_MAX_PIPED + 1)
    if len(data) > _MAX_PIPED:
        stop("standard input is over 50 MB: save it as a file, and name that in the prompt")
    found = decode(data)
    if found is None or "\0" in found.text[:8192]:
        stop("standard input is binary, not text")
    if not is_unicode(found.encoding):
        note(f"warning: standard input is read as {found.encoding}, so some letters may be wrong")
    return found.text


def offered() -> str:
    """Standard input, if a file or a pipe that speaks was put there for us."""
    try:
        mode = os.fstat(number := sys.stdin.fileno()).st_mode
        if stat.S_ISREG(mode):  # One that is partly read belongs to a `while read` loop.
            return "" if os.lseek(number, 0, os.SEEK_CUR) else piped()
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            return ""
        if os.name != "posix" or select.select([number], [], [], _SILENCE)[0]:
            return piped()
    except (OSError, ValueError):  # It is closed, or a stand-in with no descriptor.
        return ""
    advice = "pass --stdin to wait for it, or add < /dev/null"
    note(f"warning: standard input was silent for {_SILENCE:g} s, so it is not sent: {advice}")
    return ""


def pictures(paths: Sequence[Path]) -> list[Image]:
    """Exits with a usage error, before a session is made, if one cannot be sent."""
    if not paths:
        return []
    found = run_sync(message_with("", paths))
    if isinstance(found, Failure):
        stop(f"--image: {found.failure()}")
    if found.unwrap().text:
        stop("--image takes a picture or a PDF: pipe a text file in instead")
    return list(found.unwrap().images)
