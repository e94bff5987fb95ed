"""Reading what a person types: history, completion, and the keys that they pressed too early."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import anyio
import platformdirs
from prompt_toolkit.application import get_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPress

from effectagent.coding.cli.output import line, note

_PAUSE = 0.7  # Seconds without a key, after which a person has stopped typing.
_early: list[KeyPress] = []  # There is one keyboard, so there is one list.


async def set_aside() -> bool:
    """Keep all keys pressed so far from the next prompt. Gives whether there were any."""
    source, before = get_app_session().input, len(_early)
    with source.raw_mode():  # Otherwise the terminal holds back a line that has no Enter yet.
        keys = get_typeahead(source)
        while True:
            while more := source.read_keys():
                keys += more
            keys += source.flush_keys()
            if not keys:
                return len(_early) > before
            _early.extend(keys)
            keys = []
            await anyio.sleep(_PAUSE)  # The end of a sentence must not become the answer either.


def give_back() -> None:
    """Let the next prompt have the keys that were set aside."""
    source = get_app_session().input
    store_typeahead(source, [*_early, *get_typeahead(source)])
    _early.clear()


def bindings() -> KeyBindings:
    """Enter sends a message, so Alt-Enter starts a new line in it."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return keys


def history(folder: Path) -> History:
    """What was typed in this workspace before. Only the user can read the file."""
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    path = platformdirs.user_data_path("effectagent") / "history" / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        note(f"warning: what you type is not kept: {path}: {error.strerror}")
        return InMemoryHistory()
    return FileHistory(path)


class Completions(Completer):
    """Completes a command, its first argument, or a path in the workspace."""

    def __init__(self, folder: Path, arguments: Mapping[str, Iterable[str]]) -> None:
        self.commands: Mapping[str, str] = {}  # Their descriptions, by name.
        self._arguments = arguments
        self._paths = PathCompleter(get_paths=lambda: [str(folder)], expanduser=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        *before, word = document.text_before_cursor.split(" ")
        if not before and word.startswith("/") and "/" not in word[1:]:
            names = {f"/{name}": text for name, text in self.commands.items()}
        elif len(before) == 1 and before[0] in self._arguments:
            names = dict.fromkeys(self._arguments[before[0]], "")
        else:
            yield from self._paths.get_completions(Document(word.removeprefix("@")), event)
            return
        for name, text in names.items():
            if name.lower().startswith(word.lower()):
                yield Completion(name, -len(word), display_meta=line(text, 60))
