"""The slash commands that `run`, `chat` and editors share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from attrs import frozen

from effectagent.backends.local.commands import Command, called, discover_commands, find
from effectagent.backends.mcp.layer import mcp_commands
from effectagent.core.agent.agent import Agent
from effectagent.domain import Answer, Image, RunError, Source, Warned
from effectagent.domain.log import Replied
from effectagent.kernel import Do, blocking, effect, fail, service
from effectagent.services import Events, Sessions, Store

_events = service(Events)


@effect
def available(folder: Path) -> Do[Mapping[str, Command]]:
    """Every command by name. The files are read each time, so a new one works at once."""
    files = yield from blocking(lambda: discover_commands(folder, lambda *_: None))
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
            text = yield from command.expand(arguments)
            subagent, warnings = subagent or command.subagent, command.warnings
        else:
            warnings = [f"{unknown(name, commands)}, so it is sent as it is"]
    for warning in warnings:
        yield from _events.emit(Warned(Source(), warning))
    text += attached and f"\n\n{attached}"
    return (yield from agent.ask(text, session=session, files=images, subagent=subagent))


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
