"""`effectagent chat`: many turns in one session, each of which can be steered as it runs."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections import deque
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Annotated

import anyio
from attrs import Factory, define
from returns.result import Failure, Result
from typer import Argument

from effectagent import Runtime, domain, open_runtime
from effectagent.backends.local.commands import called
from effectagent.coding.cli import commands, output
from effectagent.coding.cli.asking import approval
from effectagent.coding.cli.commands import Conversation
from effectagent.coding.cli.display import Display
from effectagent.coding.cli.options import CONTINUE, SESSION, Options, chosen_session, look_up
from effectagent.coding.cli.output import INTERRUPTED, beside, has_terminal, line, note
from effectagent.coding.cli.setup import MODES
from effectagent.domain import Answer, RunError, SessionNotFound, ToolCall, View
from effectagent.features.subagents import subagents
from effectagent.kernel import Effect, around, blocking, service
from effectagent.layers import on_event
from effectagent.services import Sessions, ToolContext, ToolOutput, Tools

if TYPE_CHECKING:
    from effectagent.coding.cli.screen import Completions, Screen

_RECALLED_TURNS = 3
_RECALLED_LINES = 12
_OVERTAKEN = "Not run: the user has just written to you. Call again if it still fits."


def chat(
    options: Options,
    prompt: Annotated[str, Argument(help="The first message.", show_default=False)] = "",
    session: str | None = SESSION,
    latest: bool = CONTINUE,
) -> int:
    """Talk with the agent, turn by turn."""
    view = None
    if session := chosen_session(session, latest, options):
        with suppress(SessionNotFound):
            view = output.value_of(look_up(session, options.db))
    seat = anyio.run(_sit, Conversation.of(options, session or "", view), view, prompt.strip())
    if seat.ended:
        sys.stdout.flush()
        os._exit(INTERRUPTED)  # All is closed, and an exit would trip over a thread on the pipe.
    return output.FAILED if seat.failed and not has_terminal() else 0


async def _sit(talk: Conversation, view: View | None, first: str) -> _Seat:
    seat = _Seat(talk, deque([first] if first else []))
    display, setup = seat.display, talk.setup
    asking = approval(setup.options.on_ask, display, setup.folder)
    interpreter = setup.interpreter.add(asking, display.layer, on_event(seat.hear), _yielding)
    async with open_runtime(interpreter) as seat.runtime:
        display.say(f"{setup.agent.model}. /help lists the commands.")
        if view:
            _recall(view, display)
        with seat.whole, output.handling(seat.signalled):
            has_keyboard = has_terminal() and os.environ.get("TERM") != "dumb"
            async with seat.keyboard().open() if has_keyboard else nullcontext() as display.screen:
                while not talk.left and (text := await seat.next()) is not None:
                    await seat.take_turn(text)
            display.screen = None
        if await seat.view():
            display.say(f"session {talk.session}")
    return seat


@define
class _Seat:
    """The person's side of a conversation: what they have typed, and the turn under way."""

    talk: Conversation
    typed: deque[str | None]  # Not yet acted on. None is the end.
    display: Display = Factory(Display)
    runtime: Runtime = None  # type: ignore[assignment]  # It opens with our listener in it.
    whole: anyio.CancelScope = Factory(anyio.CancelScope)
    failed: bool = False  # The latest turn did.
    ended: bool = False  # By a signal.
    _completions: Completions | None = None
    _turn: anyio.CancelScope | None = None
    _running: bool = False  # The turn's prompt is stored, so a message would come after it.
    _sent: bool = False
    _news: anyio.Event = Factory(anyio.Event)
    _loop: asyncio.AbstractEventLoop = Factory(asyncio.get_running_loop)

    def keyboard(self) -> Screen:
        from effectagent.coding.cli.screen import Completions, Screen, history

        agent, folder = self.talk.setup.agent, self.talk.setup.folder
        declared = subagents(each for each in agent.subagents if isinstance(each, domain.AgentSpec))
        arguments = {"/task": [spec.name for spec in declared], "/model": list(agent.aliases)}
        names = self._completions = Completions(folder, arguments)
        names.commands = {name: row.description for name, row in commands.TABLE.items()}
        screen = Screen(self._take, self._stop, self._header, names, history(folder))
        screen.keys.add("s-tab")(lambda _: None if self._turn else self.talk.next_mode())
        self.talk.confirm = self._confirm
        return screen

    async def next(self) -> str | None:
        if not (self.display.screen or self.typed):
            text = (await self.runtime.run(blocking(sys.stdin.readline))).unwrap()
            return text.strip() if text else None
        async with beside(self._list_names):  # An MCP server may be slow to name its prompts.
            while not self.typed:
                await self._wait()
        return self._pop()

    async def take_turn(self, text: str) -> None:
        work: Effect[Answer | str, RunError] | None = commands.handle(self.talk, text)
        while text and work is not None:
            result, self._running, self._sent = None, False, False
            with anyio.CancelScope() as self._turn:
                async with beside(self._steer, self.display.tick):
                    result = await self.runtime.run(work)
            self._turn, self.failed, work = None, isinstance(result, Failure), None
            self._show(result)
            if self._sent and result and not self.failed:  # A message may have missed the answer.
                late = (view := await self.view()) and view.answer is None
                work = self.talk.agent.resume(self.talk.session) if late else None

    async def view(self) -> View | None:
        return (await self.runtime.run(service(Sessions).view(self.talk.session))).value_or(None)

    async def _steer(self) -> None:
        """Give the running agent each message. A command that must wait holds up those after it."""
        while True:
            if not (self.typed and (text := self.typed[0]) and self._can_take(text)):
                await self._wait()
                continue
            self._pop()
            with anyio.CancelScope(shield=True):  # It has left the queue, and must not be lost.
                if commands.builtin(text):
                    self._show(await self.runtime.run(commands.handle(self.talk, text)))
                else:
                    sending, self._sent = self.talk.agent.send(self.talk.session, text), True
                    self._show((await self.runtime.run(sending)).map(lambda _: ""))

    def _can_take(self, text: str) -> bool:
        if row := commands.builtin(text):
            return row.any_time
        call, names = called(text), self._completions.commands if self._completions else {}
        known = names.keys() - commands.TABLE  # These take pasted lines as their arguments.
        return self._running and not (call and (call[0] in known or "\n" not in text))

    def hear(self, event: domain.Event) -> None:
        if not self._running and isinstance(event, domain.StepStarted | domain.ToolStarted):
            self._running = True
            self._news.set()

    def signalled(self, number: int, _: object) -> None:
        """Ctrl-C stops the turn. Any other signal ends the chat. A second skips the cleaning up."""
        if number != signal.SIGINT or not (self._turn or self.display.screen):
            self.ended = True
        scope = self.whole if self.ended else self._turn
        if scope and scope.cancel_called:
            self.display.screen.quit() if self.display.screen else os._exit(INTERRUPTED)
        elif scope:
            self._loop.call_soon_threadsafe(scope.cancel)

    def _stop(self) -> None:
        if self._turn:
            self._turn.cancel()

    def _take(self, text: str | None) -> None:
        if text != "":
            self.typed.append(text)
            self._news.set()

    async def _wait(self) -> None:
        await self._news.wait()
        self._news = anyio.Event()

    async def _confirm(self, text: str) -> bool:
        note(text)
        with self.display.quiet():
            return (await self.display.ask("Go on? [y]es, [n]o: ") or "").lower() in ("y", "yes")

    async def _list_names(self) -> None:
        if self._completions:
            self._completions.files.cache_clear()
            found = (await self.runtime.run(commands.described(self.talk))).unwrap()
            self._completions.commands = {name: row.description for name, row in found.items()}

    def _header(self) -> tuple[list[str], str]:
        rows = self.display.status.rows("Esc stops") if self._turn else []
        rows += [f"next: {line(text or '/exit', 60)}" for text in self.typed]
        if (mode := self.talk.mode) != "default":
            rows.append(f"{MODES[mode][0]}. Shift-Tab changes the mode.")
        return rows, "steer> " if self._turn else "you> "

    def _pop(self) -> str | None:
        if (text := self.typed.popleft()) and self.display.screen:
            note(f"you> {text}")
        return text

    def _show(self, result: Result[Answer | str, RunError] | None) -> None:
        if result is None:
            self.display.say("stopped. /resume goes on.")
        elif isinstance(result, Failure):
            self.display.answer(getattr(result.failure(), "text", ""))
            self.display.say(f"error: {line(str(result.failure()), 1000)}", output.RED)
        elif isinstance(outcome := result.unwrap(), Answer):
            self.display.answer(outcome.text)
        elif isinstance(outcome, commands.Diff):
            output.note_diff(outcome.replace("\r\n", "\n").rstrip("\n").split("\n"), "")
        elif outcome:
            note(outcome)


@around(Tools.run)
async def _yielding(inner: Tools, call: ToolCall, context: ToolContext) -> ToolOutput:
    """The model chose this call before it had read the user's latest words, which may forbid it."""
    view = await service(Sessions).view(context.view.info.id)
    mine = next((each for each in view.calls if each.key == context.key), None)
    unread = any(item.id in view.requests for item in view.turn.waiting)
    if unread and mine and mine.spec and not (mine.spec.read_only or mine.answers):
        return ToolOutput(_OVERTAKEN, is_error=True)
    return await inner.run(call, context)


def _recall(view: View, display: Display) -> None:
    """Show where the session left off."""
    turns: list[tuple[str, str]] = []
    for item in view.history:
        if isinstance(item.message, domain.UserMessage) and item.protected:  # No summary.
            turns.append((item.message.text, ""))
        elif item.is_reply and turns:
            turns[-1] = turns[-1][0], item.message.text or turns[-1][1]
    for prompt, answer in turns[-_RECALLED_TURNS:]:
        lines = answer.strip().splitlines()
        display.say(f"you: {line(prompt, 200)}")
        display.draw("\n".join(lines[:_RECALLED_LINES]), sys.stderr)
        if len(lines) > _RECALLED_LINES:
            display.say("…")
    if turns and view.answer is None:
        display.say("The last turn did not finish. /resume goes on.")
