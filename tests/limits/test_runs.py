"""Runs and sessions, at each limit and just past it."""

import pytest
from starlette.testclient import TestClient

from effectagent import Agent, CompactionConfig, run_pure
from effectagent.backends.ag_ui import ag_ui_app
from effectagent.backends.runtimes import simulation
from effectagent.domain import CompactionError, ContextOverflow
from effectagent.domain.policy import InvalidSetting
from effectagent.features.recall.search import Query
from effectagent.kernel import effect, service, sleep
from effectagent.services import Memory, Store
from effectagent.testing import call
from tests.core.test_tool_search import bench as searching
from tests.support import Bench


def test_compactions_that_make_no_room_end():
    def outcome(refusals):
        talk = [call("page", n=n, size=300) for n in range(30)]
        return Bench(*talk, *[ContextOverflow("too long")] * refusals, "Done.").ask()

    assert outcome(3).unwrap().text == "Done."
    assert isinstance(outcome(4).failure(), CompactionError)


def test_a_setting_has_a_largest_number():
    assert CompactionConfig(reserved=2_147_483_647)
    with pytest.raises(InvalidSetting, match="reserved"):
        CompactionConfig(reserved=2_147_483_648)


@pytest.mark.parametrize(("unit", "most"), [("a\n", 2000), ("a", 50 * 1024)])
def test_a_result_is_shown_whole_up_to_its_limits(unit, most):
    texts = [unit * most, unit * (most + 1)]

    def give(n: int) -> str:
        """Give a text."""
        return texts[n]

    bench = Bench(call("give", n=0), call("give", n=1), "Done.", window=1_000_000)
    bench.ask(tools=[give]).unwrap()
    whole, clipped = (result.text for result in bench.results())
    assert whole == texts[0] and "recall" in clipped


def test_a_query_keeps_its_first_words():
    words = [a + b + "x" for a in "bcdfghjkl" for b in "bcdfghjkl"]
    assert list(Query.of(" ".join(words[:65])).terms) == words[:64]


def test_a_search_gives_the_best_few_tools():
    run = searching(call("find_tools", query="books report"), "Done.")
    run.ask(tools=["*"]).unwrap()
    assert sum(tool.name.startswith("mcp__") for tool in run.requests()[-1].tools) == 5


def test_a_summary_remembers_only_so_many_facts():
    facts = "\n".join(f"- Fact {n}." for n in range(21))
    bench = Bench("Noted. " * 50, "Noted. " * 50, memories=[facts])
    for _ in range(2):
        bench.ask(compaction=CompactionConfig(flush_before_compact=True, keep_messages=1))
    bench.run(bench.agent.compact("s")).unwrap()
    kept = bench.run(service(Memory).facts(bench.view().info.workspace, 100)).unwrap()
    assert sorted(kept) == sorted(f"Fact {n}." for n in range(20))


def test_a_simulation_that_never_ends_is_reported(monkeypatch):
    @effect
    def naps(count):
        for _ in range(count):
            yield from sleep(1)
        return count

    monkeypatch.setattr(simulation, "_MAX_WAITS", 100)
    assert run_pure(naps(95)).unwrap() == 95  # The runtime takes a few waits itself.
    with pytest.raises(RuntimeError, match="hangs"):
        run_pure(naps(101))


def test_a_session_id_has_a_longest_length():
    bench = Bench("Hi.")
    assert bench.run(Agent().ask("Hi.", session="x" * 200)).unwrap()
    assert "1 to 200" in bench.run(Agent().ask("Hi.", session="x" * 201)).failure().message
    assert len(bench.run(service(Store).sessions()).unwrap()) == 1


def test_a_front_ends_message_id_has_a_longest_length():
    def post(id):
        message = {"id": id, "role": "user", "content": "Hi."}
        return http.post("/", json={"threadId": "s", "runId": "r", "messages": [message]}).text

    bench = Bench("Hello.")
    app = ag_ui_app(Agent(), bench.interpreter, token="secret")
    with TestClient(app, headers={"Authorization": "Bearer secret"}) as http:
        assert "at most 200" in post("x" * 201)
        assert bench.run(service(Store).sessions()).unwrap() == []
        assert "Hello." in post("x" * 200)
