"""One setting for how hard a model thinks, and each provider's field for it."""

import pytest

from effectagent import Agent, defaults, run_sync
from effectagent.coding.cli.app import invoke
from effectagent.domain import ModelError
from tests.providers.support import Heard, complete, play, wired
from tests.standins.chat import ChatServer
from tests.standins.messages import MessagesServer
from tests.standins.responses import ResponsesServer
from tests.standins.server import call, in_turn

FIELDS = ("reasoning", "reasoning_effort", "thinking", "output_config")
ADAPTIVE = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 16_384}}


def fields(seen):
    return {name: seen.body[name] for name in FIELDS if name in seen.body}


@pytest.mark.parametrize(
    ("api", "model", "effort", "sent"),
    [
        (ResponsesServer, "openai/x", "high", {"reasoning": {"effort": "high"}}),
        (ResponsesServer, "openai/x", None, {}),
        (ChatServer, "gemini/x", "low", {"reasoning_effort": "low"}),
        (ChatServer, "openrouter/x", "low", {"reasoning": {"effort": "low"}}),
        (MessagesServer, "anthropic/claude-opus-4-6", "high", ADAPTIVE),
        (MessagesServer, "anthropic/claude-haiku-4-5", "high", BUDGET),
        (MessagesServer, "anthropic/claude-opus-4-6", "none", {"thinking": {"type": "disabled"}}),
    ],
)
def test_each_provider_gets_its_own_field(api, model, effort, sent):
    with api() as server:
        Agent(model, effort=effort).ask("Go.").run_sync(defaults(base_url=server.url)).unwrap()
    assert fields(server.requests[0]) == sent


def test_it_shares_a_field_with_settings():
    with ResponsesServer() as server:
        layers = wired(server, settings={"openai": {"reasoning": {"summary": "auto"}}})
        run_sync(complete(server, effort="low"), layers).unwrap()
    assert fields(server.requests[0]) == {"reasoning": {"effort": "low", "summary": "auto"}}


@pytest.mark.parametrize(
    "words", ["Unsupported value: 'reasoning_effort' is 'max'", 'invalid think value: "max"']
)
def test_a_level_that_is_refused_is_left_out_with_one_warning_and_others_are_not(words):
    def decide(seen):
        return ModelError(words) if seen.body.get("reasoning_effort") == "max" else "Done."

    def program():
        for effort in ("max", "max", "low"):
            yield from complete(server, effort=effort)

    with ChatServer(decide) as server:
        play(server, program, heard := Heard())
    sent = [seen.body.get("reasoning_effort") for seen in server.requests]
    assert sent == ["max", None, None, "low"]
    assert heard.warnings == [f"{server.model} does not take the effort 'max': going on without"]


def test_a_claude_of_unknown_age_gets_a_budget_if_it_asks_for_one():
    refusal = ModelError("adaptive thinking is not supported on this model")
    with MessagesServer(in_turn(refusal, "Done.")) as server:
        run_sync(complete(server, effort="high"), wired(server)).unwrap()
    assert [fields(seen) for seen in server.requests] == [ADAPTIVE, BUDGET]


@pytest.mark.parametrize(("settings", "limit"), [({}, 8192), ({"max_tokens": 6000}, 6000)])
def test_its_budget_gives_way_to_the_models_limit_and_to_the_users(settings, limit):
    with MessagesServer(tells_window=False) as server:
        server.most = 8192
        work = complete(server, model="anthropic/claude-3-5-haiku", effort="max")
        run_sync(work, wired(server, settings={"anthropic": settings})).unwrap()
    body = server.requests[-1].body
    assert (body["max_tokens"], body["thinking"]["budget_tokens"]) == (limit, limit // 2)


def test_a_users_own_budget_over_the_models_limit_is_an_error():
    with MessagesServer(tells_window=False) as server:
        server.most = 8192
        work = complete(server, model="anthropic/claude-3-5-haiku")
        error = run_sync(work, wired(server, settings={"anthropic": BUDGET})).failure()
    assert "> 8192" in error.message


def test_an_unknown_level_is_refused_at_once():
    with pytest.raises(ValueError, match="'effort' must be in"):
        Agent(effort="hard")


def test_the_flag_is_remembered_and_inherited_and_a_file_sets_its_own(tmp_path):
    (tmp_path / "subagents").mkdir()
    (tmp_path / "subagents/quick.md").write_text("---\ndescription: Quick.\neffort: Low\n---\nGo.")
    tasks = [call("task", agent=name, prompt="Go.") for name in ("quick", "general-purpose")]
    with ChatServer(in_turn(tasks[0], "Done.", tasks[1], "Done.")) as server:
        where = ["--dir", str(tmp_path), "--db", str(tmp_path / "db"), "--session", "s"]
        model = ["--model", server.model, "--base-url", server.url]
        assert invoke(["run", "Go.", *where, *model, "--effort", "high"]) == 0
        assert invoke(["run", "Again.", *where]) == 0
    sent = [seen.body["reasoning_effort"] for seen in server.requests]
    assert sent == ["high", "low", "high", "high", "high", "high"]
