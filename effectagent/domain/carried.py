"""What stays in the context when the messages that held it have gone."""

from typing import Literal

from attrs import field, frozen


@frozen
class Said:
    """A message of the user that a summary has replaced. A long one keeps its head and tail."""

    id: str
    position: int
    text: str = field(repr=False)
    length: int  # Of the whole text.
    images: int = 0

    @property
    def is_clipped(self) -> bool:
        return self.length > len(self.text)


@frozen
class Loaded:
    """Instructions that a tool has loaded. Their first line names them, and how to load them."""

    pin: str
    id: str  # Of the result that showed them.
    text: str = field(repr=False)


@frozen
class Term:
    """Something in play in the work, which `Notes` may list.

    Attributes:
        kind: Whether it is a file, a command, or any other name.
        text: How it is spelt.
        score: How recently and how often it was used.
        id: The latest entry that used a file or a command.
        tools: Those that were used on a file.
    """

    kind: Literal["file", "command", "name"]
    text: str
    score: float
    id: str = ""
    tools: tuple[str, ...] = ()


@frozen
class Notes:
    """Working notes on what a prune or a summary has removed. They replace the earlier notes.

    The model sees the `text`. Later notes build on the `terms`, which were scored at `position`.
    """

    text: str = ""
    terms: tuple[Term, ...] = field(default=(), repr=False)
    position: int = 0


@frozen
class Carried:
    said: tuple[Said, ...] = ()  # Oldest first.
    unsaid: int = 0  # Earlier messages that only `recall` still has.
    loaded: tuple[Loaded, ...] = ()  # Oldest first.
    notes: Notes = Notes()
