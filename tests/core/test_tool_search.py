"""Hundreds of tools in a small window."""

import pytest

from effectagent import Agent, ask, deny, run_pure
from effectagent.core.session.tokens import estimate, schema_text
from effectagent.domain import ModelError, ModelInfo, ToolSpec, Warned
from effectagent.kernel import around, fail, provide, succeed
from effectagent.layers import fallback, record, replay
from effectagent.services import Mcp, Model, Tool, ToolOutput
from effectagent.testing import ScriptedModel, call, crash_everywhere, doubles
from tests.support import Bench

REIMBURSE = "mcp__shop__reimburse"
FIND = call("find_tools", query="give money back to a customer")
FILLER = "Give the figures of a customer ledger, sorted by the date on which they came back. " * 7


class Servers:
    def __init__(self, count=400, **more):
        described = {
            f"mcp__{('books', 'stock')[n % 2]}__report_{n}": FILLER[:500] for n in range(count - 1)
        }
        described |= {REIMBURSE: "Give a customer their money back"}
        described |= {f"mcp__shop__{name}": text for name, text in more.items()}
        self._tools = {
            name: Tool(ToolSpec(name, text, {}), lambda *_: succeed(ToolOutput("Ran.")))
            for name, text in described.items()
        }

    def tools(self):
        return succeed(self._tools)

    def instructions(self):
        return succeed(())


def bench(*script, servers=None, window=32_000, layers=(), **more):
    layers = [provide(Mcp).value(servers or Servers()), *layers]
    return Bench(*script, window=window, layers=layers, **more)


def names(request):
    return [each.name for each in request.tools]


def test_400_tools_take_under_8000_tokens_and_the_right_one_is_found():
    run = bench(FIND, call(REIMBURSE), FIND, "Done.")
    assert run.ask(tools=["*"]).unwrap().text == "Done."
    first, found, *later = run.requests()
    assert estimate(f"{first.system}{schema_text(first.tools)}{first.messages[0].text}") < 8000
    assert [name for name in names(first) if "mcp" in name or "find" in name] == ["find_tools"]
    assert all(f"MCP server {name}" in first.system for name in ("books", "stock", "shop"))
    listed, ran, _ = run.results()
    assert listed.text.splitlines()[1] == f"- {REIMBURSE}: Give a customer their money back"
    assert ran.text == "Ran."
    # The cache holds: a find only adds to the end, and nothing else changes anything.
    assert found.tools[: len(first.tools)] == first.tools
    assert [(r.system, r.tools) for r in later] == [(first.system, found.tools)] * 2


@pytest.mark.parametrize(("count", "deferred"), [(1, False), (15, False), (25, True)])
def test_tools_are_held_back_only_past_a_tenth_of_the_window(count, deferred):
    run = bench("Done.", servers=Servers(count))
    run.ask()
    (request,) = run.requests()
    assert ("find_tools" in names(request), REIMBURSE in names(request)) == (deferred, not deferred)
    assert ("find_tools" in request.system) == deferred


@pytest.mark.parametrize("given", [None, 2_000_000])
@pytest.mark.parametrize(("count", "deferred"), [(125, False), (126, True)])
def test_or_past_the_providers_count(count, deferred, given):
    limit = around(Model.info)(lambda inner, model: ModelInfo(2_000_000, max_tools=128))
    everything = [call(name) for name in Servers(count)._tools]
    run = bench(everything, "Done.", servers=Servers(count), window=2_000_000, layers=[limit])
    run.ask(context_window=given).unwrap()  # It has three tools of its own.
    assert ("find_tools" in names(run.requests()[0])) == deferred
    assert len(run.requests()[1].tools) == 128


def test_a_fallback_model_gets_no_more_tools_than_it_takes():
    @around(Model.info)
    def limit(inner, model):
        return ModelInfo(2_000_000, max_tools=128 if model == "b/spare" else None)

    @around(Model.complete)
    def failing(inner, request):
        down = request.model != "b/spare" and len(request.messages) > 1
        return fail(ModelError("down")) if down else inner.complete(request)

    layers = [limit, failing, fallback("b/spare")]
    run = bench(call(REIMBURSE), "Done.", servers=Servers(150), window=2_000_000, layers=layers)
    assert run.ask().unwrap().text == "Done."
    first, spare = run.requests()
    assert (len(first.tools), len(spare.tools)) == (153, 128)
    assert {"echo", REIMBURSE} < set(names(spare))
    assert "25 are left out" in run.heard(Warned)[-1].message


def test_a_found_tool_outlasts_a_summary_and_the_run():
    run = bench(FIND, call("page", n=1), "Found.", call(REIMBURSE), "Done.")
    run.ask().unwrap()
    run.run(run.agent.compact("s")).unwrap()
    assert run.view().summary
    run.run(run.agent.ask("Now do it.", session="s")).unwrap()
    assert REIMBURSE in names(run.requests()[3])
    assert run.results()[-1].text == "Ran."


def test_a_found_tool_outlasts_a_crash_anywhere():
    models = []

    def world():
        models.append(ScriptedModel(FIND, "Done.", window=4096))
        return doubles(models[-1]).provide(Mcp, Servers(6))

    outcomes = crash_everywhere(Agent(), "Go.", world)
    assert {outcome.unwrap().text for outcome in outcomes} == {"Done."}
    assert all(REIMBURSE in names(model.requests[-1]) for model in models)


def test_a_run_that_searched_replays(tmp_path):
    run = bench(FIND, call(REIMBURSE), "Done.", layers=[record(tmp_path / "run.jsonl")])
    run.ask().unwrap()
    replaying = doubles(ScriptedModel()).add(replay(tmp_path / "run.jsonl"))
    assert run_pure(run.agent.ask("Go."), replaying).unwrap().text == "Done."


def test_the_rules_hold():
    script = FIND, call("find_tools", query=REIMBURSE), call(REIMBURSE), "Done."
    run = bench(*script)
    run.ask(permissions=[deny("mcp__shop__*")]).unwrap()
    by_words, by_name, called = run.results()
    assert "reimburse" not in by_words.text + by_name.text
    assert "Permission denied" in called.text
    assert not any("reimburse" in r.system or REIMBURSE in names(r) for r in run.requests())

    run = bench(*script)
    run.ask(permissions=[ask("*")]).unwrap()
    assert [result.is_error for result in run.results()] == [False, False, True]
    assert "needs approval" in run.results()[-1].text


@pytest.mark.parametrize("name", [REIMBURSE, f"functions.{REIMBURSE}<|channel|>commentary"])
def test_a_tool_whose_name_is_known_needs_no_search(name):
    run = bench([call(name), call("mcp__shop__invented")], "Done.")
    run.ask().unwrap()
    assert [result.is_error for result in run.results()] == [False, True]
    assert names(run.requests()[-1])[-2:] == ["find_tools", REIMBURSE]


def test_found_tools_keep_to_a_quarter_of_the_window():
    finds = [call("find_tools", query=f"report_{n}") for n in range(0, 120, 10)]
    servers = Servers(120, tome="An almanac. " * 1000)
    run = bench(*finds, call("find_tools", query="almanac"), "Done.", servers=servers, window=4000)
    run.ask().unwrap()
    for request in run.requests():
        assert estimate(schema_text([t for t in request.tools if t.deferrable])) <= 1000
    last = names(run.requests()[-1])
    assert ("mcp__books__report_110" in last, "mcp__books__report_0" in last) == (True, False)
    assert run.results()[-1].text == "mcp__shop__tome is too large for your context."


def test_a_search_that_finds_nothing_changes_nothing():
    run = bench(call("find_tools", query="zebra"), call("find_tools", query=3), "Done.")
    run.ask().unwrap()
    assert [result.is_error for result in run.results()] == [False, True]
    assert len({request.tools for request in run.requests()}) == 1


def test_a_subagent_searches_for_itself():
    task = call("task", description="refund", agent="general-purpose", prompt="Refund.")
    run = bench(task, "Done.", agents={"general-purpose": [FIND, call(REIMBURSE), "Paid."]})
    run.ask(tools=["task"]).unwrap()
    assert run.results("general-purpose")[-1].text == "Ran."
    assert REIMBURSE not in names(run.requests(agent="main")[-1])


def test_search_can_be_denied_and_a_users_tool_keeps_its_name():
    def find_tools() -> str:
        return "In the shed."

    for options in ({"permissions": [deny("find_tools")]}, {"tools": [find_tools]}):
        run = bench(call("find_tools"), "Done.", servers=Servers(25))
        run.ask(**options).unwrap()
        assert REIMBURSE in names(run.requests()[0])
    assert run.results()[0].text == "In the shed."
