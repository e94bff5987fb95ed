"""`effectagent chat`: many turns in one session."""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable
from typing import Annotated

import anyio
import typer
from returns.result import Failure
from typer import Option

from effectagent.backends.runtimes.live import open_runtime
from effectagent.coding.cli import chat_commands, remembered
from effectagent.coding.cli.conversation import Conversation
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.output import FAILED, INTERRUPTED, line, stop
from effectagent.coding.cli.setup import Options, build, with_options
from effectagent.coding.cli.terminal import approval, has_terminal, interruptible
from effectagent.domain import AgentSpec, SessionNotFound, UserMessage, View
from effectagent.features.subagents.roster import subagents
from effectagent.kernel import blocking
from effectagent.presets import on_event

_RECALLED_TURNS = 3
_RECALLED_LINES = 12


@with_options
def chat(
    options: Options,
    session: Annotated[str | None, Option(metavar="ID", help="Start or go on with it.")] = None,
    latest: remembered.Continue = False,
) -> None:
    """Talk with the agent, turn by turn."""
    session, view = remembered.chosen(session, latest, options), None
    if session is not None:
        found = remembered.look_up(session, options.db)
        if view := found.value_or(None):
            options = remembered.completed(options, view, same_run=False)
        elif isinstance(found, Failure) and not isinstance(found.failure(), SessionNotFound):
            stop(found.failure(), FAILED)
    setup, display = build(options), Display()
    asking = approval(options.on_ask, display, setup.folder)
    interpreter = setup.interpreter.add(asking, on_event(display))

    async def main() -> Conversation:
        async with open_runtime(interpreter) as runtime:
            talk = Conversation(runtime, options, setup, display, session or "", view is not None)
            display.say(f"{setup.agent.model}. /help lists the commands.")
            if view:
                _recall(view, display)
            read = _from_terminal(talk) if has_terminal() else _from_pipe(talk)
            while not (talk.ended or talk.left):
                if (text := await interruptible(read, talk.hear)) is None:
                    break
                if text:
                    await chat_commands.handle(talk, text)
            if talk.started:
                display.say(f"session {talk.session}")
        return talk

    talk = anyio.run(main)
    if talk.ended:
        sys.stdout.flush()
        os._exit(INTERRUPTED)  # All is closed, and an exit would trip over a thread on the pipe.
    raise typer.Exit(FAILED if talk.failed and not has_terminal() else 0)


def _recall(view: View, display: Display) -> None:
    """Show where the session left off."""
    turns: list[tuple[str, str]] = []
    for item in view.history:
        if isinstance(item.message, UserMessage) and item.protected:  # It is no summary or notice.
            turns.append((item.message.text, ""))
        elif item.is_reply and turns:
            turns[-1] = turns[-1][0], item.message.text or turns[-1][1]
    for prompt, answer in turns[-_RECALLED_TURNS:]:
        lines = answer.strip().splitlines()
        more = ["…"] if len(lines) > _RECALLED_LINES else []
        display.say("\n".join([f"you: {line(prompt, 200)}", *lines[:_RECALLED_LINES], *more]))
    if turns and view.answer is None:
        display.say("The last turn did not finish. /resume goes on.")


def _from_pipe(talk: Conversation) -> Callable[[], Awaitable[str | None]]:
    async def read() -> str | None:
        text = (await talk.runtime.run(blocking(sys.stdin.readline))).unwrap()
        return text.strip() if text else None

    return read


def _from_terminal(talk: Conversation) -> Callable[[], Awaitable[str | None]]:
    from prompt_toolkit import PromptSession

    from effectagent.coding.cli import keyboard

    agent, folder = talk.setup.agent, talk.setup.folder
    declared = subagents(each for each in agent.subagents if isinstance(each, AgentSpec))
    arguments = {"/task": [spec.name for spec in declared], "/model": list(agent.aliases)}
    completions = keyboard.Completions(folder, arguments)
    prompt = PromptSession[str](
        history=keyboard.history(folder),
        completer=completions,
        complete_while_typing=False,
        key_bindings=keyboard.bindings(),
    )

    async def list_commands() -> None:
        found = await chat_commands.described(talk)
        completions.commands = {name: text for name, (_, text) in found.items()}

    async def read() -> str | None:
        keyboard.give_back()
        completions.commands = completions.commands or dict.fromkeys(chat_commands.TABLE, "")
        async with anyio.create_task_group() as group:
            group.start_soon(list_commands)  # An MCP server may be slow to name its prompts.
            try:
                return (await prompt.prompt_async("you> ", handle_sigint=False)).strip()
            except KeyboardInterrupt:
                return ""
            except EOFError:
                pass
            finally:
                group.cancel_scope.cancel()
        return None

    return read
