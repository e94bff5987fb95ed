"""`bash(background=true)`, with the real shell, the real bubblewrap and real checkpoints."""

import os
import sys

import anyio
import pytest

from effectagent import Agent, allow, deny, open_runtime, run_pure
from effectagent.domain import JobFinished, ToolResult, Warned
from effectagent.features.jobs import commands
from effectagent.features.jobs.services import MAX_UNREAD
from effectagent.kernel import around, locally, provide, sleep
from effectagent.layers import checkpoints, on_event, sandbox
from effectagent.presets import defaults
from effectagent.services import Exit, Model, Shell, Tools
from effectagent.testing import ScriptedModel, ScriptedShell, call, crash_everywhere, doubles
from tests.servers import find, until
from tests.unattended.desk import tree
from tests.unattended.plans import NOTICE, following, job

AGENT = Agent(tools=["bash", "write"], permissions=[allow("bash"), allow("edit")])
PYTHON = f"{os.path.realpath(sys.executable)} -I -S -u"


def behind(command, **more):
    return call("bash", command=command, background=True, **more)


def once(file):
    return call("bash", command=f"until [ -s {file} ]; do sleep 0.01; done")


def is_alive(pid_file):
    return os.path.exists(f"/proc/{pid_file.read_text().strip()}/cwd")


class Chat:
    """Turns in one open runtime."""

    def __init__(self, runtime):
        self.runtime, self.messages = runtime, []

    async def turn(self, *steps, agent=AGENT):
        model = ScriptedModel(*steps, "Done.")
        work = locally(agent.ask("Go.", session="s"), provide(Model).value(model))
        (await self.runtime.run(work)).unwrap()
        self.messages = model.requests[-1].messages
        return [m.text for m in self.messages if isinstance(m, ToolResult)][-len(steps) :]

    @property
    def notices(self):
        return [m.text for m in self.messages if m.text.startswith(NOTICE)]


def chatting(world, talk, backend="asyncio"):
    async def main():
        async with open_runtime(world) as runtime:
            return await talk(Chat(runtime))

    return anyio.run(main, backend=backend)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_output_is_read_once_and_a_stop_is_gentle_first(tmp_path, backend):
    script = "trap 'echo bye; exit' TERM; echo één; sleep 60 & echo $$ > pid; wait"

    async def talk(chat):
        steps = behind(script), once("pid"), job("t1.1"), job("t1.1", "wait", timeout=0.01)
        started, _, first, second = await chat.turn(*steps)
        assert started.startswith("Started job t1.1.") and is_alive(tmp_path / "pid")
        assert first == "één\n[Job t1.1 is still running.]" and second.startswith("[No new output")
        assert await chat.turn(job("t1.1", "stop")) == ["bye\n[Job t1.1 was stopped.]"]
        assert not is_alive(tmp_path / "pid") and not chat.notices

    chatting(defaults(workspace=tmp_path), talk, backend)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_command_ends_with_the_runtime_and_is_then_reported_as_lost(tmp_path, backend):
    world, events = defaults(workspace=tmp_path), []
    script = "trap '' TERM; sleep 60 & echo $! > pid; wait"
    chatting(world, lambda chat: chat.turn(behind(script), once("pid")), backend)
    until(lambda: not is_alive(tmp_path / "pid"), 20)  # A kill takes effect a moment later.

    async def talk(chat):
        assert "is over" in (await chat.turn(job("t1.1")))[0]
        assert len(chat.notices) == 1 and "was lost" in chat.notices[0]

    chatting(world.add(on_event(events.append)), talk)
    assert [event.status for event in events if isinstance(event, JobFinished)] == ["lost"]


def test_deleting_a_session_stops_its_commands(tmp_path):
    async def talk(chat):
        await chat.turn(behind("echo $$ > pid; sleep 60"), once("pid"))
        (await chat.runtime.run(AGENT.delete("s"))).unwrap()
        assert not is_alive(tmp_path / "pid")

    chatting(defaults(workspace=tmp_path), talk)


def test_a_timeout_holds_and_unread_output_is_bounded(tmp_path):
    flood = f"head -c {MAX_UNREAD + 7} /dev/zero | tr '\\0' x; echo END"
    events = []

    async def talk(chat):
        starts = [behind("sleep 60", timeout=0.05), behind(flood)]
        await chat.turn(starts, [job("t1.1", "wait"), job("t1.2", "wait")])

    chatting(defaults(workspace=tmp_path).add(on_event(events.append)), talk)
    texts = [e.result.text for e in events if hasattr(e, "result") and e.call.name == "job"]
    timed, flooded = sorted(texts, key=len)
    assert "timed out and was killed" in timed
    assert flooded.startswith("[11 earlier characters were dropped.]\nxxx")
    assert flooded.endswith("xEND\n[Job t1.2 ended with exit code 0.]")


@around(Shell.run)
def slow(inner, command, timeout):
    yield from sleep(float(command.split()[-1]))
    return (yield from inner.run(command, timeout))


def pure(*steps, agent=AGENT, layers=()):
    model = ScriptedModel(*steps, "Done.")
    shell = ScriptedShell(lambda command: Exit(f"ran {command}", 3))
    run_pure(agent.ask("Go."), doubles(model, shell=shell).add(slow, *layers)).unwrap()
    return model.requests[-1]


def test_a_plain_shell_and_its_layers_run_jobs_and_the_end_is_told_at_the_next_step():
    request = pure(behind("make 5"), call("bash", command="other 9"), job("t1.1"))
    *_, other, notice, _, read = (message.text for message in request.messages)
    assert other.startswith("ran other") and "ran make" not in notice
    assert "t1.1 (command: make 5) ended with exit code 3" in notice and 'job(id="t1.1")' in notice
    assert read == "ran make 5\n[Job t1.1 ended with exit code 3.]"


def test_a_background_command_is_judged_like_any_other():
    agent = Agent(tools=["bash"], permissions=[allow("bash"), deny("bash:rm *")])
    assert "Permission denied" in pure(behind("rm 1"), agent=agent).messages[-1].text


def test_another_products_word_for_the_background_is_understood():
    request = pure(call("bash", command="serve 99", run_in_background=True))
    assert request.messages[-1].text.startswith("Started job")


def test_a_job_with_no_timeout_has_the_longest_that_a_shell_is_given():
    given = []
    noting = around(Shell.run)(lambda inner, command, timeout: given.append(timeout) or Exit())
    pure([behind("serve"), behind("serve", timeout=1e9)], job("t1.2", "wait"), layers=[noting])
    assert given == [7 * 24 * 3600] * 2


def test_a_wait_has_a_longest_time():
    request = pure(behind("serve 3601"), job("t1.1", "wait", timeout=1e9))
    assert request.messages[-1].text.endswith("is still running.]")


def test_only_the_latest_commands_that_have_ended_can_still_be_read(monkeypatch):
    monkeypatch.setattr(commands, "_MAX_ENDED", 1)
    pause = call("bash", command="pause 1")
    steps = [step for _ in range(3) for step in (behind("make 0"), pause)]
    *_, first, second = pure(*steps, [job("t1.1"), job("t3.1")]).messages
    assert "output is no longer kept" in first.text and "ran make" in second.text


def test_a_runtime_runs_a_bounded_number_of_commands(monkeypatch):
    monkeypatch.setattr(commands, "MAX_RUNNING", 2)
    assert "commands already" in pure([behind("serve 99")] * 3).messages[-1].text


def test_job_comes_with_the_first_job_unless_it_is_denied_or_the_name_is_the_users():
    def job() -> str:
        """Find a job."""
        return "hired"

    def offered(tools, *steps, rules=()):
        agent = Agent(tools=tools, permissions=[allow("bash"), *rules])
        return {tool.name: tool.description for tool in pure(*steps, agent=agent).tools}

    start = behind("make 0")
    assert "job" in offered(["bash", "job"]) and "job" in offered(["bash"], start)
    assert "job" not in offered(["*"]) | offered(["*"], start, rules=[deny("job")])
    assert offered(["bash", job], start)["job"] == "Find a job."


def test_a_crash_at_any_call_never_starts_a_command_twice():
    shells = []

    def world():
        shells.append(ScriptedShell({"make 0.5": "made"}))
        model = following(main=[behind("make 0.5"), job("t1.1", "wait")])
        return doubles(model, shell=shells[-1]).add(slow)

    answers = [outcome.unwrap().text for outcome in crash_everywhere(AGENT, "main", world)]
    assert any("was lost" in text for text in answers)
    assert {len(shell.commands) for shell in shells} == {0, 1}


def test_in_the_sandbox_a_later_command_reaches_the_server_and_the_job_is_confined(tmp_path):
    find("bwrap")
    (work := tmp_path / "work").mkdir()
    (work / "page").write_text("served")
    (work / ".env").write_text("SECRET")
    serve = f"cat .env; touch ../escaped; {PYTHON} -m http.server 8123 -b 127.0.0.1"
    up = "until (: < /dev/tcp/127.0.0.1/8123) 2> /dev/null; do sleep 0.02; done"
    get = "from urllib.request import *; print(urlopen('http://127.0.0.1:8123/page').read())"
    fetch = call("bash", command=f'{up}; no_proxy="*" {PYTHON} -c "{get}"')

    async def talk(chat):
        agent = Agent(tools=["bash"])  # With no rule that allows it.
        await chat.turn(behind(serve), agent=agent)
        fetched, log = await chat.turn(fetch, job("t1.1", "stop"), agent=agent)
        assert fetched == "b'served'\n" and "GET /page" in log and "SECRET" not in log
        _, blocked = await chat.turn(behind("touch /usr/x"), job("t6.1", "wait"), agent=agent)
        assert blocked.count("Read-only") == 1 and "The sandbox is the likely cause" in blocked

    chatting(defaults(workspace=work).add(sandbox()), talk)
    assert not (tmp_path / "escaped").exists()


def test_a_protected_file_that_a_running_job_makes_is_told_of_before_the_next_step(tmp_path):
    find("bwrap")
    events = []

    @around(Tools.run)
    async def lingering(inner, call, context):
        output = await inner.run(call, context)
        while not (tmp_path / "made").exists():
            await anyio.sleep(0.01)
        return output

    async def talk(chat):
        await chat.turn(behind("name=env; touch .${name}rc made; sleep 60"))
        assert any(isinstance(event, Warned) for event in events)

    chatting(defaults(workspace=tmp_path).add(sandbox(), lingering, on_event(events.append)), talk)
    (warning,) = (event.message for event in events if isinstance(event, Warned))
    assert ".envrc appeared" in warning


def beside_a_job(tmp_path, steps, meanwhile, then):
    """Run a turn in which `meanwhile` happens between two calls, after the last of `steps`."""
    (work := tmp_path / "work").mkdir()
    (work / "mine").write_text("old")
    left = iter(range(len(steps), -9, -1))

    @around(Model.complete)
    async def thinking(inner, request):
        if next(left) == 0:
            meanwhile(work)
        return await inner.complete(request)

    async def talk(chat):
        await chat.turn(*steps, call("write", path="last", content="run"))
        await then(chat.runtime.run, work)

    chatting(defaults(workspace=work).add(checkpoints(tmp_path / "kept"), thinking), talk)


def test_what_the_user_saves_beside_a_job_is_kept_and_named_unless_the_rewind_is_forced(tmp_path):
    def saving(work):
        for name in ("mine", "new", "last"):
            (work / name).write_text("user")

    async def then(run, work):
        done = (await run(AGENT.rewind("s"))).unwrap()
        assert {p.name: p.read_text() for p in work.iterdir()} == dict.fromkeys(
            ("mine", "new", "last"), "user"
        )
        assert done.restored == ("last",) and "your work: last, mine, new." in done.warnings[0]
        assert not (await run(AGENT.redo("s"))).unwrap().warnings
        assert not (await run(AGENT.rewind("s", force=True))).unwrap().warnings
        assert {p.name: p.read_text() for p in work.iterdir()} == {"mine": "old"}

    beside_a_job(tmp_path, [behind("sleep 60 < mine")], saving, then)


def test_a_file_of_the_runs_that_the_user_saves_beside_a_job_is_a_conflict(tmp_path):
    def saving(work):
        for name in ("mine", "shared"):
            (work / name).write_text("user")

    async def then(run, work):
        before, error = tree(work), (await run(AGENT.rewind("s"))).failure()
        assert error.conflicts == ("shared",) and error.message.endswith("ran: mine")
        assert tree(work) == before

    steps = [behind("sleep 60"), call("write", path="shared", content="run")]
    beside_a_job(tmp_path, steps, saving, then)


def test_a_rewind_restores_what_a_job_wrote_between_calls_and_stops_it(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "a").write_text("old")
    go, pid = tmp_path / "go", tmp_path / "pid"
    script = f"until [ -e {go} ]; do sleep 0.01; done; echo new > a; echo $$ > {pid}; sleep 60"

    @around(Model.complete)
    async def thinking(inner, request):
        if isinstance(request.messages[-1], ToolResult):
            go.touch()
            while not (pid.exists() and pid.read_text()):
                await anyio.sleep(0.01)
        return await inner.complete(request)

    async def talk(chat):
        await chat.turn(behind(script))
        (work / "mine").write_text("between the turns")
        await chat.turn(call("write", path="b", content="b"))
        assert (await chat.runtime.run(AGENT.rewind("s"))).unwrap().restored == ("b",)
        assert is_alive(pid)
        assert (await chat.runtime.run(AGENT.rewind("s"))).unwrap().restored == ("a",)
        assert not is_alive(pid)

    chatting(defaults(workspace=work).add(checkpoints(tmp_path / "kept"), thinking), talk)
    files = {path: content for path, (_, content) in tree(work).items()}
    assert files == {"a": b"old", "mine": b"between the turns"}


def on_two_servers(tmp_path, talk):
    """The command starts on the first, and the next turn lands on the second."""
    world = defaults(workspace=tmp_path, db=tmp_path / "s.db")

    async def main():
        async with open_runtime(world) as one, open_runtime(world) as two:
            script = "echo secret; echo $$ > pid; until [ -e go ]; do sleep 0.01; done; exit 3"
            await Chat(one).turn(behind(script), once("pid"))
            await talk(Chat(one), Chat(two))

    anyio.run(main)


async def until_dead(pid_file):
    with anyio.fail_after(30):
        while is_alive(pid_file):
            await anyio.sleep(0.02)


def test_another_server_tells_the_truth_about_a_command(tmp_path):
    async def talk(first, second):
        [running] = await second.turn(job("t1.1"))
        assert running.endswith("[Job t1.1 is still running.]") and not second.notices
        (tmp_path / "go").touch()
        await until_dead(tmp_path / "pid")
        heard = await second.turn(job("t1.1", "wait"))
        assert "ended with exit code 3" in "".join([*heard, *second.notices])

    on_two_servers(tmp_path, talk)


@pytest.mark.parametrize("how", ["stop", "delete", "rewind"])
def test_another_server_stops_a_command(tmp_path, how):
    async def talk(first, second):
        if how == "stop":
            assert (await second.turn(job("t1.1", "stop")))[0].endswith("was stopped.]")
        else:
            (await second.runtime.run(getattr(AGENT, how)("s"))).unwrap()
        await until_dead(tmp_path / "pid")

    on_two_servers(tmp_path, talk)


def test_a_new_session_with_a_deleted_ones_id_gets_none_of_its_output(tmp_path):
    async def talk(first, second):
        (await second.runtime.run(AGENT.delete("s"))).unwrap()
        await second.turn(behind("true"), job("t1.1", "wait"))
        assert "secret" not in (await first.turn(job("t1.1")))[0]

    on_two_servers(tmp_path, talk)
