"""A conversation, and the commands that are built into it, on the terminal and in an editor.

To add a command, write its function and a row in `TABLE`. It gives the text to show, or an answer.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from secrets import token_hex
from typing import Any

from attrs import define, evolve, frozen

from effectagent import Agent
from effectagent.backends.local.commands import Command, called, find
from effectagent.coding.cli import commands, undo
from effectagent.coding.cli.display import Diff, gauge, totals
from effectagent.coding.cli.options import Options
from effectagent.coding.cli.output import line
from effectagent.coding.cli.setup import MODES, Setup, build, in_mode, with_model
from effectagent.coding.undo import rewinding
from effectagent.domain import Answer, Image, Rewind, RunError, SessionNotFound, ToolError, View
from effectagent.features.jobs.services import Jobs
from effectagent.kernel import Do, Effect, catch, effect, fail, service
from effectagent.rules import trigger
from effectagent.services import Sessions

_sessions = service(Sessions)


async def _nobody(question: str) -> bool:
    return False


@define
class Conversation:
    setup: Setup
    options: Options
    session: str  # It is stored with its first prompt.
    mode: str  # A key of `MODES`.
    confirm: Callable[[str], Awaitable[bool]] = _nobody  # Puts a question to the person.
    left: bool = False

    @classmethod
    def of(cls, options: Options, session: str, view: View | None, **more: Any) -> Conversation:
        """Of the modes, only the one that allows less outlasts a conversation."""
        planning = options.plan or (view is not None and "plan" in view.profile.labels)
        setup = build(evolve(options, plan=None), **more)
        return cls(setup, options, session or token_hex(6), "plan" if planning else "default")

    @property
    def agent(self) -> Agent:
        return in_mode(self.setup.agent, self.mode)

    def next_mode(self) -> None:
        names = [*MODES, *MODES]
        self.mode = names[names.index(self.mode) + 1]

    async def ask(
        self, text: str, images: Sequence[Image] = (), subagent: str | None = None
    ) -> Answer:
        return await commands.ask(
            self.agent,
            self.setup.folder,
            text,
            session=self.session,
            images=images,
            subagent=subagent,
        )


@frozen
class Builtin:
    hint: str  # Its arguments.
    description: str
    run: Callable[[Conversation, str], Coroutine[Any, Any, Answer | str]]  # Gets the line's rest.
    any_time: bool = False  # It need not wait for a turn to end.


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
        done = await catch(SessionNotFound)(effect(row.run)(chat, rest))
        return "nothing has been said yet" if isinstance(done, SessionNotFound) else done
    if name.isalpha() and "\n" not in text.strip():
        others = await commands.available(chat.setup.folder)
        if not find(others, name):
            return f"{commands.unknown(name, [*TABLE, *others])}\n{await _help(chat, '')}"
    return await chat.ask(text, images)


@effect
def described(chat: Conversation) -> Do[dict[str, tuple[str, str]]]:
    """The hint and the description of every command, by name."""
    others = yield from commands.available(chat.setup.folder)
    rows: dict[str, Builtin | Command] = dict(TABLE)
    rows |= {name: row for name, row in others.items() if name not in TABLE}
    return {name: (row.hint, row.description) for name, row in rows.items()}


async def _help(chat: Conversation, _: str) -> str:
    rows = (await described(chat)).items()
    return "\n".join(f"{line(f'/{n} {hint}'):19} {line(text, 78)}" for n, (hint, text) in rows)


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
    used, sessions = report.total, [each for _, each in report.tree()]
    return (
        f"cost: {words.cost(sessions)}, for {words.plural(used.total, 'token')} in this "
        f"session and its subagents\n{used.input:,} input, {used.output:,} output, "
        f"{used.cache_read:,} read from the cache, {used.cache_write:,} written to it"
    )


async def _diff(chat: Conversation, _: str) -> str:
    text, warnings = await rewinding.diff(chat.session)
    return Diff(
        "".join(f"warning: {each}\n" for each in warnings) + (text or "no file has changed")
    )


async def _jobs(chat: Conversation, rest: str) -> str:
    words = rest.split()
    if words and (len(words) != 2 or words[0] != "stop"):
        return "write /jobs, or /jobs stop ID"
    act = service(Jobs).act(chat.session, "".join(words[1:]), "stop" if words else "read", 0)
    done = await catch(ToolError)(act)
    return str(done.message) if isinstance(done, ToolError) else done.text


async def _model(chat: Conversation, name: str) -> str:
    changed = with_model(chat.setup, chat.options, name) if name else chat.setup
    chat.setup = await fail(RunError(changed)) if isinstance(changed, str) else changed
    return f"model: {chat.setup.agent.model}"


async def _plan(chat: Conversation, prompt: str) -> Answer | str:
    chat.mode = "default" if chat.mode == "plan" and not prompt else "plan"
    return await chat.ask(prompt) if prompt else ": ".join(MODES[chat.mode])


async def _resume(chat: Conversation, _: str) -> Answer:
    return await chat.agent.resume(chat.session)


async def _task(chat: Conversation, rest: str) -> Answer | str:
    if len(words := rest.split(None, 1)) < 2:
        return "write /task AGENT PROMPT"
    return await chat.ask(words[1], subagent=words[0])


async def _undo(chat: Conversation, flag: str, *, redo: bool = False) -> str:
    if flag not in ("", "--force"):
        return "it takes only --force"
    move: Effect[Rewind, RunError]
    move = (chat.agent.redo if redo else chat.agent.rewind)(chat.session, force=bool(flag))
    if not (flag or redo):
        if chat.confirm is _nobody:
            move = rewinding.cautiously(move)
        elif (doubt := await undo.doubt(chat.session)) and not await chat.confirm(doubt):
            return "nothing was undone"
    return "\n".join(undo.told(await undo.advised(move)))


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
    "resume": Builtin("", "go on after a stop or an error", _resume),
    "task": Builtin("AGENT PROMPT", "give a task to a subagent", _task),
    "undo": Builtin("[--force]", "take back the last turn, with its changes to files", _undo),
    "redo": Builtin("[--force]", "bring it back", partial(_undo, redo=True)),
    "exit": Builtin("", "leave, as Ctrl-D does", _exit),
}
