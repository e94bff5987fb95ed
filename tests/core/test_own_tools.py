"""A program's own tools: what the rules see of them, and what the model is told."""

import sqlite3
import threading
from contextlib import closing

import pytest

from effectagent import Agent, allow, ask, deny, run_sync, tool
from effectagent.domain import Access, Image
from effectagent.kernel import gather, sleep
from effectagent.testing import FunctionModel, call, doubles
from tests.support import Bench


def refund(order: int) -> str:
    return "Refunded."


def told(own, **options):
    bench = Bench(call(own.spec.name, order=17), "Done.")
    bench.ask(tools=[own], **options).unwrap()
    return bench.results()[0].text


@pytest.mark.parametrize(
    "needs",
    [
        lambda order: [Access("refund", order)],
        lambda order: Access("refund", order),
        lambda order: [Access("payments", order)],
        lambda **given: [Access("refund", given.get("order"))],
    ],
)
def test_rules_that_name_a_tool_hold_however_it_words_its_needs(needs):
    own = tool(refund, needs=needs)
    assert "forbids" in told(own, permissions=[deny("refund:1*")])
    assert "needs approval" in told(own, permissions=[ask("refund")])
    assert told(own, permissions=[ask("refund"), allow("refund:17")]) == "Refunded."


def test_needs_that_give_no_access_stop_the_call():
    assert "list of Access" in told(tool(refund, needs=lambda order: f"refund:{order}"))


def test_a_timeout_warns_against_a_blind_retry():
    def slow(order: int):
        yield from sleep(60)

    assert "timed out after 1 s. It may have taken effect" in told(tool(slow, timeout=1))


@pytest.mark.parametrize(
    "section",
    ["Args:\n    order: Its number.", "Parameters\n----------\norder : int\n    Its number."],
)
def test_prose_after_a_section_reaches_the_model(section):
    def described(order: int): ...

    described.__doc__ = f"Refund.\n\nAt once.\n\n{section}\n\nNever twice."
    spec = tool(described).spec
    assert spec.description == "Refund.\n\nAt once.\n\nNever twice."
    assert spec.parameters["properties"]["order"]["description"] == "Its number."


def test_database_rows_and_picture_bytes_arrive_as_data():
    def rows(order: int):
        with closing(sqlite3.connect(":memory:")) as db:
            db.row_factory = sqlite3.Row
            return db.execute("SELECT ? AS id", [order]).fetchall()

    assert told(tool(rows)) == '[{"id":17}]'
    assert Image("image/png", b"\x89PNG") == Image("image/png", "iVBORw==")


def test_many_plain_tools_can_wait_at_once():
    everyone = threading.Barrier(100, timeout=60)

    def meet() -> str:
        everyone.wait()
        return "Met."

    model = FunctionModel(lambda r: r.messages[-1].text if len(r.messages) > 1 else call("meet"))
    runs = gather([Agent(tools=[meet]).ask("Go.")] * 100)
    assert {answer.text for answer in run_sync(runs, doubles(model)).unwrap()} == {"Met."}
