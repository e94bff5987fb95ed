"""Every operation can be awaited, called from sync code, or used as an effect."""

import inspect

import anyio
import pytest
from attrs import evolve

from effectagent import Agent, Operation, Runtime, open_runtime, run_pure, tool
from effectagent.domain import SessionNotFound
from effectagent.kernel import effect, gather
from effectagent.testing import ScriptedModel, call, doubles

BACKENDS = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def scripted(monkeypatch, *replies, **options):
    interpreter = doubles(ScriptedModel(*replies))
    monkeypatch.setattr("effectagent.presets.wiring.defaults", lambda: interpreter)
    return Agent(**options)


@BACKENDS
def test_awaiting_gives_the_value_and_raises_the_failure(monkeypatch, backend):
    agent = scripted(monkeypatch, "Hello.")

    async def main():
        answer = await agent.ask("Hi.")
        assert await agent.resume(answer.session) == answer
        assert await agent.questions(answer.session) == []
        with pytest.raises(SessionNotFound, match="nowhere") as raised:
            await agent.resume("nowhere")
        assert raised.value.__context__ is None

    anyio.run(main, backend=backend)


def test_each_way_gives_the_same_answer(monkeypatch):
    agent = scripted(monkeypatch, "Hello.")
    answer = agent.ask("Hi.").run_sync().unwrap()
    again = agent.resume(answer.session)

    @effect
    def program():
        return (yield from again)

    async def shared():
        async with open_runtime(agent.interpreter) as runtime:
            assert isinstance(runtime, Runtime)
            return await runtime.run(again)

    assert isinstance(again, Operation)
    assert anyio.run(again.run).unwrap() == answer
    assert anyio.run(shared).unwrap() == answer
    assert run_pure(program(), agent.interpreter).unwrap() == answer
    assert run_pure(gather([again.map(lambda a: a.text)]), agent.interpreter).unwrap() == ["Hello."]
    assert isinstance(again.run_sync(doubles(ScriptedModel())).failure(), SessionNotFound)


def test_inside_a_tool_await_uses_the_interpreter_of_the_run():
    async def consult() -> str:
        return (await Agent().ask("What now?")).text

    model = ScriptedModel(call("consult"), "Inner.", "Outer.")
    assert Agent(tools=[consult]).ask("Go.").run_sync(doubles(model)).unwrap().text == "Outer."
    assert model.requests[-1].messages[-1].text == "Inner."


def test_a_tool_keeps_its_functions_signature():
    def add(a: int, b: int = 2) -> int:
        """Add."""
        return a + b

    for made in tool(add), tool(timeout=1)(add), evolve(tool(add), timeout=2):
        assert inspect.signature(made) == inspect.signature(add)
        assert (made.__name__, made.__doc__, made(1, b=3)) == ("add", "Add.", 4)


@BACKENDS
def test_the_wrong_form_says_which_is_right(backend):
    async def main():
        with pytest.raises(RuntimeError, match="use `await` and `run`"):
            Agent().ask("Hi.").run_sync(doubles(ScriptedModel()))
        assert (await anyio.to_thread.run_sync(in_a_thread)).unwrap().text == "Hello."
        async with open_runtime() as runtime:
            with pytest.raises(TypeError, match=r"such as agent\.ask"):
                await runtime.run(running := Agent().run("Hi."))
            running.close()

    def in_a_thread():
        return Agent().ask("Hi.").run_sync(doubles(ScriptedModel("Hello.")))

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("session", ["", "x" * 300, "a\0b", "chat/t1.1"])
def test_an_id_that_no_session_can_have_is_not_a_failure_of_the_store(session):
    result = run_pure(Agent().ask("Hi.", session=session, owner="ann"), doubles(ScriptedModel()))
    assert isinstance(result.failure(), SessionNotFound)
