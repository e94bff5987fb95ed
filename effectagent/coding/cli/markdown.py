"""A reply as Markdown on a terminal, one block at a time, so that no line is ever drawn twice."""

import re
from typing import TextIO

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown, TableElement
from rich.text import Text

from effectagent.coding.cli.output import plain

# With HTML on, `List<String>` would vanish. With entities on, `&#27;` could steer the terminal.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table").disable("entity")
_CODE = re.compile(r"`[^`]+`")
_NARROWEST = 10  # Cells across, for a column of a table.
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Cells wrap, and are never cut. With no room for columns, each cell gets a line."""
        cells = self.header.row.cells if self.header and self.header.row else []
        headings = [cell.content for cell in cells]
        if len(headings) * _NARROWEST <= options.max_width:
            for table in super().__rich_console__(console, options):
                for column in getattr(table, "columns", ()):
                    column.overflow = "fold"
                yield table
            return
        for row in self.body.rows if self.body else ():
            for heading, cell in zip(headings, row.cells, strict=False):
                yield Text.assemble((heading.plain, "bold"), ": ", cell.content)
            yield Text()


class _Document(Markdown):
    elements = {**Markdown.elements, "table_open": _Table}  # noqa: RUF012


def render(text: str, file: TextIO) -> str:
    """The lines to print to `file`, in its width and colours."""
    document = _Document("", code_theme="ansi_dark", hyperlinks=False)
    rows = plain(text).split("\n")
    for token in _PARSER.parse("\n".join(rows)):
        if token.type == "tr_open" and token.map:
            at = token.map[0]  # A `|` in code would end its cell, and the last would be dropped.
            rows[at] = _CODE.sub(lambda code: re.sub(r"(?<!\\)\|", r"\\|", code[0]), rows[at])
    document.parsed = _PARSER.parse("\n".join(rows))
    for token in (child for block in document.parsed for child in block.children or ()):
        if token.type == "softbreak":  # A model means its line breaks.
            token.type = "hardbreak"
        elif token.markup == "__":  # And it means `__init__`.
            token.type, token.tag, token.content = "text", "", "__"
    console = Console(file=file, highlight=False)
    with console.capture() as captured:
        console.print(document)
    return "\n".join(row.rstrip() for row in captured.get().split("\n")).strip("\n")


class Blocks:
    """Cuts streamed text where what follows can no longer change how it is drawn."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._fence = ""
        self.partial = ""  # The line that has not ended.

    def feed(self, text: str) -> list[str]:
        *ended, self.partial = (self.partial + text).split("\n")
        blocks = []
        for row in ended:
            blocks += self._cut(row)
            self._lines.append(row)
            if fence := _FENCE.match(row):
                closes = fence[1].startswith(self._fence) and row.strip() == fence[1]
                self._fence = fence[1] if not self._fence else "" if closes else self._fence
        return blocks + self._cut(self.partial)

    def _cut(self, row: str) -> list[str]:
        """A block ends at a blank line, unless the next is indented and so belongs to it."""
        if self._fence or not (row[:1].strip() and self._lines) or self._lines[-1].strip():
            return []
        block, self._lines = "\n".join(self._lines), []
        return [block]

    @property
    def rest(self) -> str:
        return "\n".join([*self._lines, self.partial])
