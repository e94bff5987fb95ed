"""Putting a question to the person at the terminal. Only keys pressed after it can answer it."""

from __future__ import annotations

import json
import signal
import sys
from pathlib import Path

import anyio
from attrs import Factory, frozen

from effectagent.cli import changes
from effectagent.cli.display import Display
from effectagent.cli.output import DIM, YELLOW, line, note, note_diff, visible
from effectagent.domain import Access, Question
from effectagent.domain.permissions import Decision
from effectagent.kernel import effect

_ANSWERS: dict[str, Decision] = {
    **dict.fromkeys(("o", "once", "y", "yes"), "once"),
    **dict.fromkeys(("a", "always"), "always"),
    **dict.fromkeys(("n", "no", ""), "no"),
}
_PREVIEW_LINES = 30


@frozen
class Asker:
    display: Display
    folder: Path
    _turn: anyio.Lock = Factory(anyio.Lock)  # Subagents may all ask at once.
    _granted: set[Access] = Factory(set)  # For those whose questions were already waiting.

    @effect
    async def ask(self, question: Question) -> Decision:
        async with self._turn:
            if self._granted.issuperset(question.accesses):
                return "once"
            diff = await changes.foreseen(question.call)
            with self.display.quiet():
                if not _preview(question, diff, _PREVIEW_LINES):
                    note("  [d] shows it whole", DIM)
                while True:
                    text = (await _read("Allow? [o]nce, [a]lways, [n]o: ")).lower()
                    if text == "d":
                        _preview(question, diff, None)
                    elif decision := _ANSWERS.get(text):
                        self._granted.update(question.accesses if decision == "always" else ())
                        self.display.previewed.update([question.call] if diff else [])
                        return decision


class _Stop(Exception):
    pass


async def _read(label: str) -> str:
    """One line, typed from now on. Ctrl-D gives an empty one."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    from effectagent.cli import keyboard

    prompt = PromptSession[str](output=create_output(sys.stderr), interrupt_exception=_Stop)
    if await keyboard.set_aside():
        note("What you typed before this question does not answer it.", YELLOW)
    try:
        return (await prompt.prompt_async(label, handle_sigint=False)).strip()
    except EOFError:
        pass
    except _Stop:  # The prompt read Ctrl-C as a key.
        signal.raise_signal(signal.SIGINT)
        await anyio.sleep_forever()
    return ""


def _preview(question: Question, diff: list[str] | None, limit: int | None) -> bool:
    """Show what is being approved, and give whether that was all of it."""

    def cut(rows: list[str]) -> list[str]:
        more = limit is not None and len(rows) > limit
        return [*rows[:limit], f"… and {len(rows[limit:]):,} more lines"] if more else rows

    note(f"{line(question.agent)} wants to: {visible(str(question))}", YELLOW)
    whole = diff is None or cut(diff) is diff
    for name, value in json.loads(question.call.arguments).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        rows = visible(text).split("\n")
        shown = rows if name == "command" else cut(rows)  # A cut could hide what matters most.
        said = any(access.target == text for access in question.accesses)
        if not (said or (diff is not None and name in changes.TEXTS)):
            note(f"  {line(name)}: " + "\n    ".join(shown))
            whole &= shown is rows
    note_diff(cut(diff or []))
    return whole
