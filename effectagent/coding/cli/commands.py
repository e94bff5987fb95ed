"""A conversation, and the commands that are built into it, on the terminal and in an editor.

To add a command, write its function and a row in `TABLE`. It gives the text to show, or an answer.
"""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any, Self

from attrs import astuple, define, evolve, frozen

from effectagent import Agent, domain
from effectagent.backends.local import commands as local
from effectagent.backends.local.commands import Command, called, find
from effectagent.backends.mcp.layer import mcp_commands
from effectagent.coding.cli import sessions
from effectagent.coding.cli.display import gauge, totals
from effectagent.coding.cli.options import Options, remembered
from effectagent.coding.cli.output import line, plural
from effectagent.coding.cli.setup import MODES, Setup, build, check_obeyed, in_mode
from effectagent.coding.settings.layer import FORBIDDEN
from effectagent.coding.undo import rewinding
from effectagent.domain import Answer, Image, Rewind, RunError, SessionNotFound, ToolError, View
from effectagent.features.jobs.services import Jobs
from effectagent.kernel import Effect, blocking, catch, effect, service
from effectagent.rules import trigger
from effectagent.services import Events, Sessions

_sessions = service(Sessions)


class Diff(str):
    """Text that is drawn as a diff."""


@define
class Conversation:
    setup: Setup
    session: str  # It is stored with its first prompt.
    mode: str = "default"  # A key of `MODES`.
    confirm: Callable[[str], Awaitable[bool]] | None = None  # Puts a question to the person.
    left: bool = False

    @classmethod
    def of(cls, options: Options, session: str, view: View | None, **more: Any) -> Self:
        """Of the modes, only the one that allows less outlasts a conversation."""
        options = remembered(options, view, same_run=False) if view else options
        planning = options.plan or (view and "plan" in view.profile.labels)
        setup = build(evolve(options, plan=None), **more)
        return cls(setup, session or token_hex(6), "plan" if planning else "default")

    @property
    def agent(self) -> Agent:
        return in_mode(self.setup.agent, self.mode)

    def next_mode(self) -> None:
        names = [*MODES, *MODES]
        self.mode = names[names.index(self.mode) + 1]

    async def ask(
        self, text: str, files: Sequence[Image] = (), subagent: str | None = None, piped: str = ""
    ) -> Answer:
        """`Agent.ask`, with a command replaced by its prompt. Any other text goes as it is.

        `piped` follows the prompt, and is never taken for a command's arguments.
        """
        agent = self.agent
        if call := called(text):
            commands = await available(self.setup.folder)
            if command := find(commands, call[0]):
                if "ignore_unobeyed" not in agent.labels:
                    check_obeyed(command.refusal)
                if command.forbids:
                    forbids = json.dumps([astuple(rule) for rule in command.forbids])
                    agent = evolve(agent, labels={**agent.labels, FORBIDDEN: forbids})
                text, subagent = await command.expand(call[1]), subagent or command.subagent
            unknown = f"{_unknown(call[0], commands)}, so it is sent as it is"
            for warning in command.warnings if command else [unknown]:
                await service(Events).emit(domain.Warned(domain.Source(), warning))
        text += piped and f"\n\n{piped}"
        return await agent.ask(text, session=self.session, files=files, subagent=subagent)


@effect
async def available(folder: Path) -> Mapping[str, Command]:
    """Every command by name. The files are read each time, so a new one works at once."""
    skills = await blocking(partial(local.skill_commands, folder))
    files = await blocking(partial(local.discover_commands, folder, lambda *_: None))
    return {**await mcp_commands(), **skills, **files}


@frozen
class Builtin:
    hint: str  # Its arguments.
    description: str
    run: Callable[[Conversation, str], Awaitable[Answer | str]]  # Gets the line's rest.
    any_time: bool = False  # It need not wait for a turn to end.


def _unknown(name: str, commands: Iterable[str]) -> str:
    near = "".join(f" (did you mean /{each}?)" for each in get_close_matches(name, commands, 1))
    return f"no command is named /{name}{near}"


def builtin(text: str) -> Builtin | None:
    """The command that `text` calls. Pasted lines that only start with its name call none."""
    name = (called(text) or ("", ""))[0].lower()
    row = TABLE.get("exit" if name == "quit" else name)
    return row if row and ("\n" not in text.strip() or "PROMPT" in row.hint) else None


@effect
async def handle(chat: Conversation, text: str, images: Sequence[Image] = ()) -> Answer | str:
    """Act on one message. A built-in command wins over a file of the same name."""
    name, rest = called(text) or ("", "")
    if row := builtin(text):
        try:
            return await row.run(chat, rest)
        except SessionNotFound:
            return "nothing has been said yet"
    if name.isalpha() and "\n" not in text.strip():
        others = await available(chat.setup.folder)
        if not find(others, name):
            return f"{_unknown(name, [*TABLE, *others])}\n{await _help(chat, '')}"
    return await chat.ask(text, images)


@effect
async def described(chat: Conversation) -> Mapping[str, Builtin | Command]:
    """Every command by name, with the built-in ones first."""
    return {**TABLE, **await available(chat.setup.folder), **TABLE}


async def _help(chat: Conversation, _: str) -> str:
    rows = (await described(chat)).items()
    return "\n".join(f"{line(f'/{n} {it.hint}'):19} {line(it.description, 78)}" for n, it in rows)


async def _clear(chat: Conversation, _: str) -> str:
    last, chat.session = (await _sessions.view(chat.session)).info.id, token_hex(6)
    return f"This is a new session. The last one is kept as {last}."


async def _compact(chat: Conversation, focus: str) -> str:
    before = await _sessions.view(chat.session)
    after = await chat.agent.compact(chat.session, focus)
    return "there is nothing to compact" * (before.compactions == after.compactions)


async def _context(chat: Conversation, _: str) -> str:
    view = await _sessions.view(chat.session)
    config, fixed = view.profile.compaction.config, min(view.briefing.tokens, view.tokens)
    limit = f"compacts at {trigger(view.window, config):,}" if config else "compaction is off"
    return (
        f"{gauge(view.tokens, view.window)}\n"
        f"system prompt and tools: about {fixed:,} tokens\n"
        f"{len(view.history)} messages: about {view.tokens - fixed:,} tokens\n"
        f"{limit}\nlast turn: {totals(view)}"
    )


async def _cost(chat: Conversation, _: str) -> str:
    from effectagent.coding.cli.report import collect, words

    report = await collect(chat.session)
    used = report.total
    return (
        f"cost: {words.cost(report.sessions)}, for {plural(used.total, 'token')} in this "
        f"session and its subagents\n{used.input:,} input, {used.output:,} output, "
        f"{used.cache_read:,} read from the cache, {used.cache_write:,} written to it"
    )


async def _diff(chat: Conversation, _: str) -> str:
    text, warnings = await rewinding.diff(chat.session)
    return Diff("\n".join([*map("warning: {}".format, warnings), text or "no file has changed"]))


async def _jobs(chat: Conversation, rest: str) -> str:
    words = rest.split()
    if words and (len(words) != 2 or words[0] != "stop"):
        return "write /jobs, or /jobs stop ID"
    act = service(Jobs).act(chat.session, "".join(words[1:]), "stop" if words else "read", 0)
    said = await catch(ToolError)(act)
    return said.message if isinstance(said, ToolError) else said.text


async def _model(chat: Conversation, name: str) -> str:
    chat.setup = chat.setup.with_model(name) if name else chat.setup
    return f"model: {chat.setup.agent.model}"


async def _plan(chat: Conversation, prompt: str) -> Answer | str:
    chat.mode = "default" if chat.mode == "plan" and not prompt else "plan"
    return await chat.ask(prompt) if prompt else ": ".join(MODES[chat.mode])


async def _task(chat: Conversation, rest: str) -> Answer | str:
    if len(words := rest.split(None, 1)) < 2:
        return "write /task AGENT PROMPT"
    return await chat.ask(words[1], subagent=words[0])


async def _undo(chat: Conversation, flag: str, *, redo: bool = False) -> str:
    if flag not in ("", "--force"):
        return "it takes only --force"
    move: Effect[Rewind, RunError]
    move = (chat.agent.redo if redo else chat.agent.rewind)(chat.session, force=bool(flag))
    if not (flag or redo):  # It may take the user's own work with it.
        if not chat.confirm:
            move = rewinding.cautiously(move)
        elif paths := await rewinding.unclaimed(chat.session):
            doubt = f"These changed while a command or tool ran: {rewinding.listed(paths)}."
            risk = "If you saved one meanwhile, that goes too, but a copy is kept."
            if not await chat.confirm(f"{line(doubt, 2000)} {risk}"):
                return "nothing was undone"
    return sessions.told(await sessions.advised(move))


async def _exit(chat: Conversation, _: str) -> str:
    chat.left = True
    return ""


TABLE = {
    "help": Builtin("", "list the commands", _help, any_time=True),
    "clear": Builtin("", "start a new session", _clear),
    "compact": Builtin("[FOCUS]", "summarise the history now", _compact),
    "context": Builtin("", "show what fills the window", _context, any_time=True),
    "cost": Builtin("", "show the session's tokens and cost", _cost, any_time=True),
    "diff": Builtin("", "show what the session has changed in the files", _diff, any_time=True),
    "jobs": Builtin("[stop ID]", "list the background jobs, or stop one", _jobs, any_time=True),
    "model": Builtin("[NAME]", "show the model, or change it", _model),
    "plan": Builtin("[PROMPT]", "enter plan mode, or leave it", _plan),
    "resume": Builtin("", "go on after a stop", lambda chat, _: chat.agent.resume(chat.session)),
    "task": Builtin("AGENT PROMPT", "give a task to a subagent", _task),
    "undo": Builtin("[--force]", "take back the last turn, with its changes to files", _undo),
    "redo": Builtin("[--force]", "bring it back", partial(_undo, redo=True)),
    "exit": Builtin("", "leave, as Ctrl-D does", _exit),
}
