"""The commands that are built into `chat`. To add one, write its function and a row in `TABLE`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from attrs import frozen

from effectagent.backends.local.commands import Command, called, find
from effectagent.coding.cli import commands, undo
from effectagent.coding.cli.conversation import Conversation
from effectagent.coding.cli.display import gauge
from effectagent.coding.cli.output import line, note
from effectagent.coding.cli.run import totals
from effectagent.coding.cli.setup import with_model
from effectagent.core.session.limits import trigger


@frozen
class Builtin:
    hint: str  # Its arguments.
    description: str
    run: Callable[[Conversation, str], Awaitable[None]]  # It gets the rest of the line.
    needs_session: bool = False


async def handle(chat: Conversation, text: str) -> None:
    """Act on one line. A built-in command wins over a file of the same name."""
    name, rest = called(text) or ("", "")
    if row := TABLE.get("exit" if name.lower() == "quit" else name.lower()):
        if row.needs_session and not chat.started:
            return note("nothing has been said yet")
        return await row.run(chat, rest.strip())
    if name.isalpha() and not find(others := await _others(chat), name):
        note(commands.unknown(name, [*TABLE, *others]))
        return await _help(chat, "")
    return await chat.ask(text)


async def described(chat: Conversation) -> dict[str, tuple[str, str]]:
    """The hint and the description of every command, by name."""
    rows: dict[str, Builtin | Command] = dict(TABLE)
    rows |= {name: row for name, row in (await _others(chat)).items() if name not in TABLE}
    return {name: (row.hint, row.description) for name, row in rows.items()}


async def _others(chat: Conversation) -> Mapping[str, Command]:
    return (await chat.runtime.run(commands.available(chat.setup.folder))).unwrap()


async def _help(chat: Conversation, _: str) -> None:
    for name, (hint, description) in (await described(chat)).items():
        note(f"{line(f'/{name} {hint}'):19} {line(description, 78)}")


async def _clear(chat: Conversation, _: str) -> None:
    kept = f" The last one is kept as {chat.session}." if chat.started else ""
    chat.session, chat.started = "" if chat.started else chat.session, False
    note(f"This is a new session.{kept}")


async def _compact(chat: Conversation, focus: str) -> None:
    before = await chat.view()
    after = await chat.run(chat.setup.agent.compact(chat.session, focus))
    if before and after and before.compactions == after.compactions:
        note("there is nothing to compact")


async def _context(chat: Conversation, _: str) -> None:
    if view := await chat.view():
        config, fixed = view.profile.compaction.config, min(view.briefing.tokens, view.tokens)
        limit = f"compacts at {trigger(view.window, config):,}" if config else "compaction is off"
        note(
            f"{gauge(view.tokens, view.window)}\n"
            f"system prompt and tools: about {fixed:,} tokens\n"
            f"{len(view.history)} messages: about {view.tokens - fixed:,} tokens\n"
            f"{limit}\nlast turn: {totals(view)}"
        )


async def _cost(chat: Conversation, _: str) -> None:
    from effectagent.coding.cli.report import collect, words

    if report := await chat.run(collect(chat.session)):
        used, sessions = report.total, [each for _, each in report.tree()]
        note(
            f"cost: {words.cost(sessions)}, for {words.plural(used.total, 'token')} in this "
            f"session and its subagents\n{used.input:,} input, {used.output:,} output, "
            f"{used.cache_read:,} read from the cache, {used.cache_write:,} written to it"
        )


async def _model(chat: Conversation, name: str) -> None:
    changed = with_model(chat.setup, chat.options, name) if name else chat.setup
    if isinstance(changed, str):
        return note(f"error: {line(changed, 1000)}")
    chat.setup = changed
    return note(f"model: {changed.agent.model}")


async def _resume(chat: Conversation, _: str) -> None:
    await chat.answer(chat.setup.agent.resume(chat.session))


async def _task(chat: Conversation, rest: str) -> None:
    if len(words := rest.split(None, 1)) < 2:
        return note("write /task AGENT PROMPT")
    return await chat.ask(words[1], words[0])


async def _undo(chat: Conversation, flag: str, *, redo: bool = False) -> None:
    move = chat.setup.agent.redo if redo else chat.setup.agent.rewind
    if flag not in ("", "--force"):
        note("it takes only --force")
    elif done := await chat.run(undo.advised(move(chat.session, force=bool(flag)))):
        note("\n".join(undo.told(done)))


async def _exit(chat: Conversation, _: str) -> None:
    chat.left = True


TABLE = {
    "help": Builtin("", "list the commands", _help),
    "clear": Builtin("", "start a new session", _clear),
    "compact": Builtin("[FOCUS]", "summarise the history now", _compact, needs_session=True),
    "context": Builtin("", "show what fills the window", _context, needs_session=True),
    "cost": Builtin("", "show the session's tokens and cost", _cost, needs_session=True),
    "model": Builtin("[NAME]", "show the model, or go on with another", _model),
    "resume": Builtin("", "go on after Ctrl-C or an error", _resume, needs_session=True),
    "task": Builtin("AGENT PROMPT", "give a task to a subagent", _task),
    "undo": Builtin(
        "[--force]", "take back the last turn, with its changes to files", _undo, needs_session=True
    ),
    "redo": Builtin("[--force]", "bring it back", partial(_undo, redo=True), needs_session=True),
    "exit": Builtin("", "leave, as Ctrl-D does. Ctrl-C stops only the turn", _exit),
}
