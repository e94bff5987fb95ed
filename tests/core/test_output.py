"""Finding the structured answer in what a model wrote."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import pytest
from jsonschema import validate
from pydantic import BaseModel, Field

from effectagent import Agent
from effectagent.domain import InvalidOutput
from effectagent.features.function_tools.output import Output
from effectagent.features.function_tools.schema import Shape
from effectagent.testing import call
from tests.support import Bench


@dataclass
class Ticket:
    queue: str


def fenced(text):
    return f"```json\n{text}\n```"


OLD, NEW = '{"queue": "old"}', '{"queue": "new"}'


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Ticket, f"It is {NEW}, I think.", Ticket("new")),
        (Ticket, f"<think>{fenced(OLD)} No.</think>\n{NEW}", Ticket("new")),
        (Ticket, f"{fenced(OLD)}\nOr rather:\n{NEW}\n", Ticket("new")),
        (Ticket, f"Perhaps {OLD}?\n</think>\nIt is {NEW}.", Ticket("new")),
        (Ticket, fenced(NEW) + "\nSet `cache = {}` too.", Ticket("new")),
        (list[int], fenced("[2, 3]") + "\nSource: [1]", [2, 3]),
        (list[int], fenced("[2, 3]") + "\n[1] A table of primes.", [2, 3]),
        (Ticket, fenced('{"queue": "</think>"}'), Ticket("</think>")),
        (Ticket, f"{fenced(OLD)}\n{fenced(NEW)}\nFill in {{name}} later.", Ticket("new")),
        (Ticket, f"{fenced(NEW)}\n```\nmake all\n```", Ticket("new")),
        (Ticket, '{"queue": "</think>"}', Ticket("</think>")),
        (list[Ticket], f"See [1]. Here: [{NEW}].", [Ticket("new")]),
        (list[Ticket], f"They are [{OLD}, {NEW}] today.", [Ticket("old"), Ticket("new")]),
        (list[int], "Found these\r\n[1,\r\n2]\r\nAnything else?", [1, 2]),
        (int, "<think>Is it [3]?</think> 4", 4),
    ],
)
def test_the_last_json_is_the_answer(kind, text, value):
    assert Bench(text).run(Agent().ask("?", output=kind)).unwrap().value == value


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (list[int], "No."),
        (list[int], "I found none, see note [1]."),
        (list[str], "To do:\n- [ ] reset the password"),
        (Ticket, fenced(OLD) + fenced('{"queue": null}')),
        (Ticket, f"<think>{OLD}</think> I cannot say."),
        (Annotated[int, Field(le=5)], "6"),
    ],
)
def test_output_that_stays_invalid_fails_the_run_until_it_is_resumed(kind, text):
    bench = Bench(*[text] * 4)
    error = bench.run(Agent().ask("?", session="s", output=kind)).failure()
    assert isinstance(error, InvalidOutput) and error.text == text
    assert bench.view().status == "failed"


@pytest.mark.parametrize("start", ["", "```", fenced(OLD[:-1]) + "\n"])
@pytest.mark.parametrize("loop", ["\n", "{\n", "[1] x\n", '[{"a": '])
def test_a_model_that_loops_gets_a_verdict(start, loop):
    for kind in Ticket, list[Ticket]:
        assert Output(kind).find(start + loop * 500_000).failure()


def test_a_resumed_run_gets_more_repairs():
    bench = Bench(*["No."] * 4, NEW)
    bench.run(Agent().ask("?", session="s", output=Ticket)).failure()
    assert bench.run(Agent().resume("s", output=Ticket)).unwrap().value == Ticket("new")
    assert bench.view().status == "done"


@dataclass
class Granted:
    reason: str


@dataclass
class Declined:
    reason: str


class Escalated(BaseModel):
    reason: str
    team: str


class Cat(TypedDict):
    kind: Literal["cat"]


class Dog(TypedDict):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Ticket | Granted, NEW, Ticket("new")),
        (Granted | Declined, '{"type": "Declined", "reason": "late"}', Declined("late")),
        (Granted | Escalated, '{"reason": "a", "team": "b"}', Escalated(reason="a", team="b")),
        (Escalated | int | str, '"5"', "5"),
        (Ticket | Granted | None, "null", None),
        (list[Ticket | Granted], f'[{NEW}, {{"reason": "a"}}]', [Ticket("new"), Granted("a")]),
        (Cat | Dog, '{"kind": "dog"}', {"kind": "dog"}),
    ],
)
def test_a_union_gives_the_class_that_was_meant(kind, text, value):
    assert Bench(text).run(Agent().ask("?", output=kind)).unwrap().value == value


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"reason": "a"}', "could be Granted or Declined: say which in `type`"),
        ('{"type": "Lost", "reason": "a"}', "`type` must be Granted or Declined"),
        ('{"type": "Granted"}', "as Granted: Object missing required field `reason`"),
    ],
)
def test_a_union_is_never_guessed(text, problem):
    assert problem in Shape(Granted | Declined).parse(text).failure()


def test_a_schema_names_the_classes_unless_they_name_themselves():
    def fields(kind):
        return [option["properties"] for option in Shape(kind).schema["anyOf"]]

    assert [each["type"]["enum"] for each in fields(Granted | Declined)] == [
        ["Granted"],
        ["Declined"],
    ]
    assert [list(each) for each in fields(Cat | Dog)] == [["kind"], ["kind"]]


def test_a_tools_parameter_may_be_a_union():
    def close(outcome: Granted | Declined, also: Ticket | Escalated | None = None) -> str:
        return repr((outcome, also))

    bench = Bench(call("close", outcome={"type": "Declined", "reason": "late"}), "Done.")
    bench.run(Agent(tools=[close]).ask("?")).unwrap()
    assert bench.results()[0].text == repr((Declined("late"), None))


@dataclass
class Guess:
    answer: int = 0


@dataclass
class Tree:
    children: list["Tree"]


@pytest.mark.parametrize("form", ["{}", fenced("{}"), "Here it is: {}"])
@pytest.mark.parametrize(
    ("kind", "field", "text", "value"),
    [
        (list[Ticket], "answer", f"[{NEW}]", [Ticket("new")]),
        (Ticket | Tree, "answer", '{"type": "Ticket", "queue": "new"}', Ticket("new")),
        (list[Tree], "answer", '[{"children": [{"children": []}]}]', [Tree([Tree([])])]),
        (Ticket | None, "answer", "null", None),
        (Ticket | str, "answer", '"[1]"', "[1]"),
        (Guess | int, "answer_", '{"answer": 3}', Guess(3)),
    ],
)
def test_what_is_no_object_is_asked_for_inside_one(kind, field, text, value, form):
    wrapped = f'{{"{field}": {text}}}'
    for said in form.replace("{}", wrapped), text:
        bench = Bench(said)
        answer = bench.run(Agent().ask("?", output=kind)).unwrap()
        assert (answer.value, answer.text) == (value, text)
    validate(json.loads(wrapped), schema := bench.requests()[0].output_schema)
    assert schema["required"] == [field] and json.dumps(schema) in bench.requests()[0].system


def test_a_wrong_value_inside_the_object_is_not_taken_for_a_class_with_defaults():
    bench = Bench('{"answer_": "many"}')
    result = bench.run(Agent(output_retries=0).ask("?", output=Guess | None))
    assert isinstance(result.failure(), InvalidOutput)
