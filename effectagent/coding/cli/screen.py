"""The one prompt at the foot of the terminal. It stays alive while all else is printed above it.

So the terminal never leaves raw mode, where it would split a paste into lines and cut long ones.
"""

from __future__ import annotations

import hashlib
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import cache
from itertools import islice
from pathlib import Path

import anyio
from prompt_toolkit import PromptSession, completion
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.defaults import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from effectagent.backends.local.config import data_folder
from effectagent.backends.local.text import walk
from effectagent.coding.cli import output
from effectagent.coding.cli.output import INTERRUPTED, beside, line, note

_PAUSE = 0.7  # Seconds without a key, after which a person has stopped typing.
_OFFERED = 50  # Files that one completion lists.


class Screen:
    """Takes messages at any time, and gives the keyboard to a question when one is asked."""

    def __init__(
        self,
        take: Callable[[str | None], object] = lambda text: None,  # None is Ctrl-D.
        stop: Callable[[], None] = lambda: signal.raise_signal(signal.SIGINT),
        header: Callable[[], tuple[list[str], str]] = lambda: ([], ""),  # Rows, and a label.
        completer: Completer | None = None,
        history: History | None = None,
    ) -> None:
        self._take, self._stop, self._header = take, stop, header
        self._question: str | None = None
        self._answer: str | None = None
        self._answered, self._pressed = anyio.Event(), 0.0
        self.keys, device = self._bindings(), create_output(sys.stderr)
        if isinstance(device, Vt100_Output):
            device.enable_cpr = False  # Its answer would be out of date by the next line printed.
        self._prompt = PromptSession[str](
            self._label,
            prompt_continuation="",
            history=history,
            completer=completer and completion.ThreadedCompleter(completer),
            complete_while_typing=Condition(self._is_naming),
            key_bindings=self.keys,
            enable_suspend=True,
            erase_when_done=True,
            output=device,
        )
        self._app, self._buffer = self._prompt.app, self._prompt.default_buffer
        self.refresh = self._app.invalidate
        self._app.ttimeoutlen, self._app.timeoutlen = 0.05, 0.2  # Until a lone Esc counts.
        self._app.key_processor.before_key_press += self._hear

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Screen]:
        app, started, device = self._app, anyio.Event(), self._app.output
        paste_off = device.disable_bracketed_paste
        # Each erasing would turn it off for a moment, in which a paste would count as typed.
        vars(device)["disable_bracketed_paste"] = lambda: None

        async def run() -> None:
            try:
                await app.run_async(started.set, set_exception_handler=False, handle_sigint=False)
            except EOFError:  # The terminal is gone.
                signal.raise_signal(signal.SIGTERM)

        async with beside(run):
            await started.wait()
            try:
                with output.above(self._erase):
                    yield self
            finally:
                paste_off()
                device.flush()

    async def ask(self, label: str) -> str | None:
        """One line, typed from now on. What was typed before stays a message. Ctrl-D gives None."""
        await anyio.sleep(0.05)  # For keys that are on their way.
        while (left := self._pressed + _PAUSE - time.monotonic()) > 0:
            await anyio.sleep(left)  # The end of a sentence must not become the answer either.
        draft = self._buffer.document
        self._question, self._answered = label, anyio.Event()
        self._buffer.reset()
        self._erase()
        try:
            await self._answered.wait()
            return self._answer
        finally:
            self._question = None
            self._buffer.reset(Document(draft.text + self._buffer.text * self._answered.is_set()))
            self.refresh()

    def quit(self) -> None:
        """End the program at once, but give the terminal back."""
        self._erase()
        print("\x1b[?2004l", end="", file=sys.stderr, flush=True)
        with self._app.input.cooked_mode():
            os._exit(INTERRUPTED)

    def _erase(self) -> None:
        self._app.renderer.erase()
        self.refresh()

    def _hear(self, _: object) -> None:
        self._pressed = time.monotonic() if self._question is None else 0.0

    def _label(self) -> StyleAndTextTuples:
        rows, label = self._header() if self._question is None else ([], self._question)
        return [*(("ansibrightblack", f"{row}\n") for row in rows), ("", label)]

    def _is_naming(self) -> bool:
        word = self._buffer.document.get_word_before_cursor(WORD=True)
        command = word.startswith("/") and word == self._buffer.text
        return self._question is None and (command or word.startswith("@"))

    def _enter(self, text: str | None) -> None:
        self._buffer.reset(append_to_history=self._question is None)
        if self._question is None:
            self._take(text)
        else:
            note(self._question + (text or ""))
            self._question, self._answer = None, text
            self._answered.set()

    def _bindings(self) -> KeyBindings:
        keys, empty = KeyBindings(), Condition(lambda: not self._buffer.text)
        keys.add("enter", filter=~is_searching)(lambda _: self._enter(self._buffer.text.strip()))
        keys.add("escape", "enter")(lambda _: self._buffer.insert_text("\n"))
        keys.add("c-d", filter=empty & ~is_searching)(lambda _: self._enter(None))
        keys.add("escape", filter=has_completions)(lambda _: self._buffer.cancel_completion())
        keys.add("escape", filter=~has_completions & ~is_searching)(lambda _: self._stop())

        @keys.add("c-c", filter=~is_searching)
        def _(_: KeyPressEvent) -> None:
            self._buffer.reset()
            signal.raise_signal(signal.SIGINT)

        return keys


def history(folder: Path) -> History:
    """What was typed in this workspace before. Only the user can read the file."""
    path = data_folder() / "history" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        note(f"warning: what you type is not kept: {path}: {error.strerror}")
        return InMemoryHistory()
    return FileHistory(path)


class Completions(Completer):
    """Completes a command, its first argument, a path, or after `@`, any part of a file's path."""

    def __init__(self, folder: Path, arguments: Mapping[str, Iterable[str]]) -> None:
        self.commands: Mapping[str, str] = {}  # Their descriptions, by name.
        self.files = cache(self._walk)
        self._folder, self._arguments = folder, arguments
        self._paths = completion.PathCompleter(get_paths=lambda: [str(folder)], expanduser=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        *before, word = document.text_before_cursor.replace("\n", " ").split(" ")
        if not before and word.startswith("/") and "/" not in word[1:]:
            names = {f"/{name}": text for name, text in self.commands.items()}
        elif len(before) == 1 and before[0] in self._arguments:
            names = dict.fromkeys(self._arguments[before[0]], "")
        elif not (event.completion_requested or word.startswith("@")):
            return  # The text has changed since the menu was asked for.
        else:
            mentions = list(self._mentions(word)) if word.startswith("@") else []
            path = Document(word.removeprefix("@"))
            yield from mentions or self._paths.get_completions(path, event)
            return
        for name, text in names.items():
            if name.lower().startswith(word.lower()):
                yield Completion(name, -len(word), display_meta=line(text, 60))

    def _walk(self) -> list[str]:
        folders = walk(self._folder, lambda *_: None, within=self._folder)
        found = (str(path.relative_to(self._folder)) for files in folders for path in files)
        return sorted(filter(str.isprintable, found), key=lambda path: (path[0] == ".", len(path)))

    def _mentions(self, word: str) -> Iterator[Completion]:
        part = word[1:].lower()
        found = (path for path in self.files() if part in path.lower())
        for path in islice(sorted(found, key=lambda p: not p.lower().startswith(part)), _OFFERED):
            yield Completion(f'@"{path}"' if " " in path else f"@{path}", -len(word), path)
