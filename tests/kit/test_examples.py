"""The manual's own examples, under the tools that the manual offers."""

import json

import anyio
import pytest
from returns.result import Failure

from effectagent.kernel import Entropy, service, sleep
from effectagent.testing import FunctionModel, doubles
from tests.kit.test_worlds import search


def triaging(request):
    yield from sleep((yield from service(Entropy).random()) / 50)
    text, guided = request.messages[0].text, "is a return" in request.system
    team = "delivery" if "parcel" in text else "returns" if guided and "back" in text else "billing"
    return json.dumps(team)


def test_an_evaluation_is_recorded_and_replays_with_no_key(tmp_path, monkeypatch, no_real_models):
    from docs.examples import evals

    scores = anyio.run(evals.compare, tmp_path, doubles(FunctionModel(triaging)))
    assert scores == {"short": pytest.approx(2 / 3), "guided": 1}
    assert anyio.run(evals.compare, tmp_path) == scores
    monkeypatch.setitem(evals.PROMPTS, "guided", "Guess.")
    with pytest.raises(RuntimeError, match=r"\+Guess\."):
        anyio.run(evals.compare, tmp_path)


def test_the_support_app_pays_only_what_is_approved_and_above_zero(tmp_path):
    from docs.examples.support_app import Shop, agent

    def test(world):
        (ledger := tmp_path / "ledger").write_text("")
        world.run(agent.ask("Refund 20 for order A7.", deps=Shop("Rye", ledger))).unwrap()
        assert all(each.approved for each in world.story.ran("refund"))
        assert all(json.loads(line)["amount"] > 0 for line in ledger.read_text().splitlines())

    search(test, examples=40, calls=4)


def test_the_pipeline_publishes_once_and_only_after_a_yes(tmp_path):
    from docs.examples.pipeline import review

    def test(world):
        (page := tmp_path / "page").unlink(missing_ok=True)
        result = world.run(review.start("run", ["Rye is up.", "Spelt is down."], str(page)))
        assert not isinstance(result, Failure), result
        answers = [each.text for each in world.story if each.name == "ask_for"]
        assert len(world.story.ran("publish")) == page.exists() == (answers == ["True"])

    search(test, examples=30)
