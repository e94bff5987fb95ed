"""What happened in a run, and the witness who tells it and checks our promises on the way."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from attrs import Factory, define

from effectagent.core.run.replies import result_id
from effectagent.domain import Question, Record, Refuse, Supply, ToolCall
from effectagent.domain.log import Answered, Asked, Called, Prompted, Started
from effectagent.kernel import Call, Do, Effect
from effectagent.services import ToolContext, Tools

Kind: TypeAlias = Literal[
    "ran", "approved", "refused", "supplied", "paused", "said", "delayed", "failed", "crashed"
]


@define
class Happening:
    """One line of a `Story`.

    Attributes:
        kind: A tool or a step "ran". A person "approved" or "refused" it, or "supplied" a value.
            The run "paused" for them. The model "said" its answer, something was "delayed" or
            "failed", or the process "crashed".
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
    """The calls that ran and the answers that people gave, in order. Print it to read them."""

    @property
    def names(self) -> list[str]:
        """Each happening in short, such as "approved refund" and "ran refund"."""
        return [f"{each.kind} {each.name}".strip() for each in self]

    def ran(self, *names: str) -> list[Happening]:
        """The runs of these tools or steps, or of all, in the order that they started."""
        return [each for each in self if each.kind == "ran" and (each.name in names or not names)]

    def __str__(self) -> str:
        return "\n".join(f"{number:>3}. {each}" for number, each in enumerate(self, 1))


class Broken(AssertionError):
    """A promise does not hold."""

    _is_mistake = True  # So that no tool's error result stands in for it.


def check(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


@define
class _Session:
    root: str = ""
    stored: set[str] = Factory(set)  # The ids of its entries.
    prompts: set[str] = Factory(set)
    asked: dict[str, Question] = Factory(dict)
    unrepeatable: set[str] = Factory(set)  # The keys of the calls that are marked as begun.
    starts: Counter[object] = Factory(Counter)


class Witness:
    """An interceptor of tools, steps and the store, that stands inside all other layers."""

    def __init__(self) -> None:
        self.story = Story()
        self.sessions: dict[str, _Session] = defaultdict(_Session)
        self._open: dict[int, tuple[str, str]] = {}  # Each running call's session and name.
        self._allowed: list[tuple[object, str, Mapping[str, Any]]] = []

    def tell(self, kind: Kind, *what: Any, **details: Any) -> Happening:
        self.story.append(happening := Happening(kind, *what, **details))
        return happening

    def __call__(self, call: Call, proceed: Effect[Any, Any]) -> Do[Any, Any]:
        if call.method == "run":
            wanted, context, *_ = call.arguments.values()
            if call.service is Tools:
                self._check_start(wanted.name, context)
            return (yield from self._running(wanted, context, proceed))
        value = yield from proceed
        if call.method == "create":
            self.sessions[call.arguments["info"].id].root = call.arguments["info"].root
        elif call.method == "delete":
            self.sessions.pop(call.arguments["session"], None)
        elif call.method == "append":
            session, records, *_ = call.arguments.values()
            for record in records:
                self._stored(self.sessions[session], record)
        return value

    def _check_start(self, name: str, context: ToolContext) -> None:
        view, key = context.view, context.key
        seen, place = self.sessions[view.info.id], (view.info.id, result_id(key))
        # A call that paused to ask for a value runs again for each one that it is given.
        answers = (answer for each in view.calls if each.key == key for answer in each.answers)
        turn = key, sum(each.question.schema is not None for each in answers)
        seen.starts[turn] += 1
        check(place[1] not in seen.stored, f"{name} ran again after it had finished, at {place}")
        once = seen.starts[turn] == 1 or view.briefing.by_name[name].repeatable
        check(once, f"{name} is not safe to repeat, but ran twice, at {place}")

    def _running(self, call: ToolCall, context: ToolContext, work: Effect[Any]) -> Do[Any]:
        info, arguments = context.view.info, json.loads(call.arguments)
        scopes = ((info.id, context.key), info.root)
        approved = any((scope, call.name, arguments) in self._allowed for scope in scopes)
        beside = {name for at, name in self._open.values() if not info.id.startswith(f"{at}/")}
        note = f" in {context.view.source.agent}" * bool(info.parent)
        note += f" while {' or '.join(sorted(beside))} is running" * bool(beside)
        ran = self.tell("ran", call.name, arguments, approved=approved, note=note)
        self._open[id(ran)] = info.id, call.name
        try:
            output = yield from work
            ran.text = str(getattr(output, "text", output))
            return output
        except Exception as error:
            ran.text = str(error)
            raise
        finally:
            del self._open[id(ran)]

    def _stored(self, seen: _Session, record: Record) -> None:
        if record.id in seen.stored:
            return
        seen.stored.add(record.id)
        if isinstance(entry := record.entry, Prompted):
            seen.prompts.add(entry.message.text)
        elif isinstance(entry, Started) or (isinstance(entry, Called) and entry.started):
            seen.unrepeatable.add(entry.key)
        elif isinstance(entry, Asked):
            seen.asked[entry.question.key] = entry.question
        elif isinstance(entry, Answered) and (asked := entry.question or seen.asked.get(entry.key)):
            self._answered(asked, entry, seen.root)

    def _answered(self, question: Question, entry: Answered, root: str) -> None:
        ruling, name = entry.decision, question.call.name
        arguments = getattr(ruling, "arguments", None) or question.arguments
        if isinstance(ruling, Supply):
            note = "" if question.approvable else question.message and repr(question.message)
            self.tell("supplied", name, arguments, text=repr(ruling.value), note=note)
        elif ruling == "no" or isinstance(ruling, Refuse):
            self.tell("refused", name, arguments)
        else:
            self.tell("approved", name, arguments, note=" for good" * (ruling == "always"))
            scope = root if ruling == "always" else (question.session, entry.key)
            self._allowed.append((scope, name, arguments))
