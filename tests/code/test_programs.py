"""What a program can do, and what the model hears of it."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from textwrap import dedent
from typing import Annotated, Any, Literal

import anyio
import pytest
from attrs import evolve
from pydantic import BaseModel, Field

from effectagent import Agent, around, extras, provider_tool, run, tool
from effectagent.domain import StepStarted
from effectagent.features.code import sandbox
from effectagent.kernel import Clock, TimedOut, service, timeout
from effectagent.services import Tools
from effectagent.testing import ScriptedModel, call, doubles
from tests.support import Bench, echo


@dataclass
class Order:
    cents: int
    tags: list[str]
    note: str | None = None


def order(number: int, full: bool = False) -> Order:
    """Look up an order."""
    if number < 0:
        raise KeyError(number)
    return Order(number, ["new"], "Leave it with the neighbour. " * 70 if full else None)


def same(value):
    return value


def result(code, *tools, **options):
    bench = Bench(call("run_code", code=dedent(code)), "Done.")
    bench.ask(tools=[order, echo, same, *tools, "run_code"], **options).unwrap()
    (only,) = bench.results()
    return only


def test_a_sum_of_200_results_takes_under_a_fiftieth_of_the_tokens_of_plain_calls():
    code = (
        "total = 0\nfor n in range(200):\n    total += (await order(number=n, full=True))['cents']"
    )
    coded = Bench(call("run_code", code=f"{code}\nprint(total)"), "Done.")
    plain = Bench([call("order", number=n, full=True) for n in range(200)], "Done.", window=10**7)
    coded.ask(tools=[order, "run_code"]).unwrap()
    plain.ask(tools=[order]).unwrap()
    assert [each.text for each in coded.results()] == ["19900"]
    few, many = (sum(e.tokens for e in each.heard(StepStarted)) for each in (coded, plain))
    assert few * 50 < many


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("await order(number=3)", "{'cents': 3, 'tags': ['new'], 'note': None}"),
        ("[await echo(text=t) for t in ('42', '{}', '', 'null')]", "['42', '{}', '', 'null']"),
        (
            "[await same(value=v) for v in (1.5, None, [], 'hi', True)]",
            "[1.5, None, [], 'hi', True]",
        ),
        ("await same(value={'b', 'a'})", "['a', 'b']"),
        ("import datetime\nawait same(value=datetime.date(2020, 1, 2))", "2020-01-02"),
        ("print('a')\nreturn 'é'", "a\né"),
        ("f = echo\nawait f(text='x')", "x"),
        (
            "import asyncio\nasync def main():\n  return await echo(text='x')\nasyncio.run(main())",
            "x",
        ),
        ("(await order(3, full=False))['cents']", "3"),
        ("x = 1", "The program ended, and printed nothing."),
    ],
)
def test_tools_give_values_and_the_model_gets_what_is_printed_or_returned(code, text):
    given = result(code)
    assert (given.text, given.is_error) == (text, False)


def test_the_description_has_the_signatures_and_says_that_variables_do_not_last():
    bench = Bench(call("run_code", code="x = 1"), call("run_code", code="x"), "Done.")
    odd = [tool(echo, name="sum"), tool(echo, name="say-it"), provider_tool("web_search")]
    bench.ask(tools=[order, *odd, "run_code"]).unwrap()
    (text,) = [each.description for each in bench.requests()[0].tools if each.name == "run_code"]
    assert "Variables do NOT last" in text and "NameError" in bench.results()[1].text
    assert sorted(text.split("\n")[1:]) == [
        "order(number: int, full: bool = ...) -> "
        "{'cents': int, 'tags': list[str], 'note': str | None}",
        "recall(query: str = ..., id: str = ..., offset: int = ...) -> str",
        "say_it(text: str) -> str",
        "sum_(text: str) -> str",
    ]
    assert result("await sum_(text=await say_it(text=str(sum([1, 2]))))", *odd).text == "3"


def test_an_error_gives_the_line_what_was_printed_and_the_calls_that_had_run():
    given = result("await order(number=1)\nprint('so far')\nawait order(number=-1)")
    assert given.is_error and given.text.startswith("so far\n")
    assert "line 3" in given.text and "RuntimeError: order: KeyError: -1" in given.text
    assert given.text.endswith(
        't1.100001: order {"number": 1}\nt1.100002: order {"number": -1} (failed)'
    )


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1\ndef f(:", "line 2"),
        ("await order(3, number=3)", "order(): pass each argument once, by its keyword"),
        ("await echo('a', 'b')", "echo(): pass each argument once"),
        ("await order(number='x')", "Invalid arguments"),
        ("await order(number=float('nan'))", "TypeError: order(): "),
        ("await order(number=print)", "TypeError: order(): "),
        ("order(number=1)", "ended before calls of order could run"),
        ("await run_code(code='1')", "NameError"),
        ("await order(number=1)\n10**5000", "had already run (1 of order)"),
        ("await nothing()", "NameError"),
        ("open('pyproject.toml').read()", "PermissionError"),
        ("from pathlib import Path\nPath('x').write_text('x')", "PermissionError"),
        ("import os\nos.getenv('HOME')", "not supported"),
        ("import socket", "No module named 'socket'"),
        ("'x' * 2**30", "memory limit exceeded"),
        ("def f():\n  f()\nf()", "RecursionError"),
        ("while True:\n  print('x' * 999)", "may print 1,000,000 characters"),
        ("\nawait echo(text='x' * 10**6)", "line 2: a program may pass 1,000,000 characters"),
        ("import time\ntime.sleep(601)", "line 2: a program may sleep for 600 seconds"),
        ("import asyncio\nawait asyncio.sleep(10**9)", "line 2: a program may sleep"),
    ],
)
def test_a_bad_program_gets_a_clear_error(code, words):
    given = result(code)
    assert given.is_error and words in given.text


def test_a_program_cannot_catch_its_limits(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    assert "time limit exceeded" in result("try:\n  while 1: pass\nexcept BaseException: 1").text
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 60)
    monkeypatch.setattr(sandbox, "MAX_CALLS", 5)
    text = result("while True:\n  try: await echo(text='x')\n  except BaseException: pass").text
    assert "line 2: a program may make 5 calls" in text and "(5 of echo)" in text
    monkeypatch.setattr(sandbox, "MAX_REQUESTS", 50)
    assert "limit" in result("import time\nwhile True: time.time()").text


def test_calls_run_together_and_any_number_can_be_gathered():
    barrier = threading.Barrier(3, timeout=20)

    def meet(n: int) -> int:
        barrier.wait()
        return n

    code = "import asyncio\nawait asyncio.gather(*[meet(n=n) for n in range(3)])"
    model = ScriptedModel(call("run_code", code=code), "Done.")
    Agent(tools=[meet, "run_code"]).run_sync("Go.", interpreter=doubles(model)).unwrap()
    assert model.requests[-1].messages[-1].text == "[0, 1, 2]"
    code = """
        import asyncio
        async def cents(n):
            try:
                return (await order(number=n))["cents"]
            except RuntimeError:
                return None
        await asyncio.gather(*[cents(n) for n in range(-2, 250)]) == [None, None, *range(250)]
    """
    assert result(code).text == "True"


def test_a_sleep_takes_the_runtimes_time_and_moves_the_programs_clock():
    def now():
        return (yield from service(Clock).now())

    code = """
        import asyncio, datetime, time
        began, first = datetime.datetime.now(datetime.timezone.utc), await now()
        await asyncio.gather(asyncio.sleep(30), asyncio.sleep(20))
        time.sleep(5)
        await now() - first, (datetime.datetime.now(datetime.timezone.utc) - began).seconds
    """
    assert result(code, now).text == "(35.0, 35)"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_busy_program_leaves_the_loop_free_and_ends_when_cancelled(backend, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 3600)
    world = doubles(ScriptedModel(call("run_code", code="while True: pass")))
    asking = timeout(Agent(tools=["run_code"]).ask("Go."), 0.4)
    assert isinstance(anyio.run(run, asking, world, backend=backend).failure(), TimedOut)


def test_only_its_name_turns_it_on_and_a_missing_extra_takes_one_line(monkeypatch):
    monkeypatch.setitem(extras._MODULES, "code", ("not_installed",))

    def run_code(code: str) -> str:
        """The user's own."""
        return "mine"

    bench = Bench("Done.", call("run_code", code="1"), "Done.")
    bench.ask(tools=["*"]).unwrap()
    assert "run_code" not in [each.name for each in bench.requests()[0].tools]
    bench.ask(tools=[run_code]).unwrap()
    assert bench.results()[0].text == "mine"
    with pytest.raises(ImportError, match=r"^this needs the code extra: .*\[code\]'$"):
        bench.ask(tools=["run_code"])


def test_the_interpreter_is_imported_only_for_a_program():
    code = "import sys, effectagent as e; e.Agent(tools=['run_code']).layer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "features.code.tool" in loaded and "monty" not in loaded


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Literal["1", "true"], "true"),
        (Literal["a", 1], 1),
        (Annotated[str, Field(max_length=5)], "12345"),
        (str | dict, "12"),
        (str | dict, {"a": 1}),
        (int, 1.5),
        *((Any, value) for value in ("123", "null", "", " \n", "(no text)", None, 123, 2**70)),
        (str | None, ""),
        (str | None, None),
        (str | int, "7"),
        (str, "\n"),
    ],
)
def test_text_is_told_from_the_json_that_it_looks_like(hint, value):
    def get() -> hint:
        return value

    assert result("[await get()]", get).text == repr([value])


@pytest.mark.parametrize(
    ("output", "said", "value"),
    [
        (None, "12", "12"),
        (Order, '```json\n{"cents": 1, "tags": []}\n```', {"cents": 1, "tags": [], "note": None}),
        (list[int], '{"answer": [1, 2]}', [1, 2]),
    ],
)
def test_a_task_gives_the_value_of_its_subagents_output(output, said, value):
    code = "[await task(agent='clerk', prompt='Look.')]"
    bench = Bench(call("run_code", code=code), "Done.", agents={"clerk": [said]})
    bench.ask(tools=["run_code"], subagents=[Agent(name="clerk", output=output)]).unwrap()
    assert bench.results()[-1].text == repr([value])


def test_a_result_keeps_its_nan_and_infinity():
    def extremes() -> list[float | None]:
        return [float("nan"), float("-inf"), None]

    assert result("await extremes()", extremes).text == "[nan, -inf, None]"


def test_a_result_may_have_keys_that_are_no_text():
    def counts() -> dict:
        return {True: 2, (1, 2): None}

    assert result("await counts()", counts).text == "{'True': 2, '(1, 2)': None}"


def test_a_value_that_json_writes_as_text_has_no_quotes_in_it():
    def due() -> date:
        return date(2030, 1, 2)

    def price() -> Decimal:
        return Decimal("1.50")

    assert result("[await due(), await price()]", due, price).text == "['2030-01-02', '1.50']"


@pytest.mark.parametrize(("by_alias", "key"), [(False, "full_name"), (True, "fullName")])
def test_a_signature_names_the_keys_that_the_result_has(by_alias, key):
    class User(BaseModel, serialize_by_alias=by_alias):
        full_name: str = Field(alias="fullName")
        password: str = Field("secret", exclude=True)

    def load() -> User | Order:
        return User(fullName="Ann")

    def save(user: User) -> str:
        return user.full_name

    code = "user = await load()\n[user, await save(user=user)]"
    bench = Bench(call("run_code", code=code), "Done.")
    bench.ask(tools=[load, save, "run_code"]).unwrap()
    assert bench.results()[0].text == str([{key: "Ann"}, "Ann"])
    told = next(each for each in bench.requests()[0].tools if each.name == "run_code")
    assert f"load() -> {{'{key}': str}} | {{'cents': int," in told.description


def test_words_that_a_layer_adds_to_a_value_never_pass_for_the_value():
    def in_stock() -> bool:
        return False

    @around(Tools.run)
    async def noting(inner, made, context):
        output = await inner.run(made, context)
        return evolve(output, text=f"{output.text} Audited.")

    bench = Bench(call("run_code", code="'ship' if await in_stock() else 'wait'"), "Done.")
    bench.run(Agent(tools=[in_stock, "run_code"]).ask("Go."), noting).unwrap()
    assert "RuntimeError: in_stock gave no value, but: false Audited." in bench.results()[0].text


@pytest.mark.parametrize(("kills", "text"), [({1}, "[0, 1, 2]"), ({1, 2}, "interpreter failed")])
def test_a_program_whose_process_is_killed_goes_on_once_from_the_log(monkeypatch, kills, text):
    boxes, ran, make = [], [], sandbox.Sandbox
    monkeypatch.setattr(sandbox, "Sandbox", lambda *args: boxes.append(make(*args)) or boxes[-1])

    def note(number: int) -> int:
        ran.append(number)
        if number in kills:
            os.kill(boxes[-1]._pid, signal.SIGKILL)
        return number

    assert text in result("[await note(number=n) for n in range(3)]", note).text
    assert ran == [0, 1, 2]
