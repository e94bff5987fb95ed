"""What happened in a run, in the words that a test asserts on and a person reads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from attrs import Factory, define

from effectagent.domain import (
    Question,
    Record,
    Refuse,
    StoreError,
    Supply,
    ToolCall,
)
from effectagent.domain.log import Answered, Asked
from effectagent.kernel import Do, Effect, Interpreter, Layer, around
from effectagent.kernel.effects import T
from effectagent.services import Steps, Store, ToolContext, Tools

Kind: TypeAlias = Literal[
    "ran", "approved", "refused", "supplied", "paused", "said", "delayed", "failed", "crashed"
]


@define
class Happening:
    """One line of a `Story`.

    Attributes:
        kind: A tool or a step "ran". A person "approved" or "refused" it, or "supplied" a value.
            The run "paused" for them. The model "said" its answer,
            something was "delayed" or "failed", or the process
            "crashed".
        name: The name of the tool or the step.
        arguments: Its arguments.
        text: What it gave, or what was said.
        approved: For a call that ran, whether a person had approved it with these arguments.
    """

    kind: Kind
    name: str = ""
    arguments: Mapping[str, Any] = Factory(dict)
    text: str = ""
    approved: bool = False
    _note: str = ""

    def __str__(self) -> str:
        given = ", ".join(f"{key}={value!r:.80}" for key, value in self.arguments.items())
        what = f"{self.name}({given})"
        return {
            "ran": f"{what} runs{self._note}"
            + f", and gives {self.text!r:.100}" * (self.text not in ("", "null")),
            "approved": f"A person approves {what}{self._note}",
            "refused": f"A person refuses {what}",
            "supplied": f"A person answers {self._note or 'for ' + what} with {self.text:.100}",
            "paused": "The run pauses to wait for a person, and is resumed",
            "said": f"The model answers {self.text!r:.200}",
            "delayed": self.text,
            "failed": f"{self.text} fails",
            "crashed": f"The process crashes {self.text}, and is restarted",
        }[self.kind] + "."


class Story(list[Happening]):
    """The calls that ran and the answers that people gave, in order. Print it to read them.

    A `World` has one. To get one from any other run, add `story.layer()` to its interpreter.
    """

    @property
    def names(self) -> list[str]:
        """Each happening in short, such as "approved refund" and "ran refund"."""
        return [f"{each.kind} {each.name}".strip() for each in self]

    def ran(self, *names: str) -> list[Happening]:
        """The runs of these tools or steps, or of all, in the order that they started."""
        return [each for each in self if each.kind == "ran" and (each.name in names or not names)]

    def __init__(self) -> None:
        self._asked: dict[tuple[str, str], Question] = {}
        self._open: dict[int, tuple[str, Happening]] = {}
        self._heard: set[tuple[str, str]] = set()
        self._allowed: list[tuple[object, str, Mapping[str, Any]]] = []

    def tell(self, kind: Kind, *what: Any, **details: Any) -> Happening:
        """Add a line, from the fields of a `Happening`."""
        self.append(happening := Happening(kind, *what, **details))
        return happening

    def layer(self) -> Layer:
        """The layer that fills this story."""
        return Interpreter(
            around(Tools.run)(
                lambda inner, call, context: self._running(call, context, inner.run(call, context))
            ),
            around(Steps.run)(
                lambda inner, call, context, work: self._running(
                    call, context, inner.run(call, context, work)
                )
            ),
            around(Store.append)(self._stored),
        )

    def _running(self, call: ToolCall, context: ToolContext, work: Effect[T, Any]) -> Do[T, Any]:
        info, arguments = context.view.info, json.loads(call.arguments)
        scopes = ((info.id, context.key), info.root)
        approved = any((scope, call.name, arguments) in self._allowed for scope in scopes)
        beside = {each.name for at, each in self._open.values() if not info.id.startswith(f"{at}/")}
        note = f" in {context.view.source.agent}" * bool(info.parent)
        note += f" while {' or '.join(sorted(beside))} is running" * bool(beside)
        ran = self.tell("ran", call.name, arguments, approved=approved, note=note)
        self._open[id(ran)] = info.id, ran
        try:
            output = yield from work
            ran.text = str(getattr(output, "text", output))
            return output
        except Exception as error:
            ran.text = str(error)
            raise
        finally:
            del self._open[id(ran)]

    def _stored(
        self, inner: Store, session: str, records: Sequence[Record], after: int, claim: str | None
    ) -> Do[list[Record], StoreError]:
        stored = yield from inner.append(session, records, after, claim)
        for record in records:
            if isinstance(entry := record.entry, Asked):
                self._asked[session, entry.question.key] = entry.question
            elif isinstance(entry, Answered) and (session, record.id) not in self._heard:
                self._heard.add((session, record.id))
                if question := entry.question or self._asked.get((session, entry.key)):
                    self._answer(question, entry, (yield from inner.find(session)).root)
        return stored

    def _answer(self, question: Question, entry: Answered, root: str) -> None:
        ruling, name = entry.decision, question.call.name
        arguments = getattr(ruling, "arguments", None) or question.arguments
        if isinstance(ruling, Supply):
            note = "" if question.approvable else question.message and repr(question.message)
            self.tell("supplied", name, arguments, text=repr(ruling.value), note=note)
        elif ruling == "no" or isinstance(ruling, Refuse):
            self.tell("refused", name, arguments)
        else:
            always = ruling == "always"
            self.tell("approved", name, arguments, note=" for good" * always)
            self._allowed.append(
                (root if always else (question.session, entry.key), name, arguments)
            )

    def __str__(self) -> str:
        return "\n".join(f"{number:>3}. {each}" for number, each in enumerate(self, 1))
