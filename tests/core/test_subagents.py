import pytest
from attrs import evolve

from effectagent import Agent, CompactionConfig, allow, ask, deny, tool
from effectagent.backends.local.project import LocalProject
from effectagent.domain import (
    AgentSpec,
    Compacted,
    ModelError,
    Paused,
    StepStarted,
    Stuck,
    ToolStarted,
    Warned,
)
from effectagent.kernel import ensuring, gather, provide, service, sleep, succeed, timeout
from effectagent.layers import approvals
from effectagent.services import Approval, Project, Sessions, Store
from effectagent.testing import FunctionModel, ScriptedApproval, Trace, call
from tests.support import Bench, echo

GENERAL = "general-purpose"


def task(agent=GENERAL, prompt="Do it.", **more):
    return call("task", description="Work", agent=agent, prompt=prompt, **more)


def offered(bench, agent):
    return {spec.name for spec in bench.requests(agent=agent)[0].tools}


def test_a_child_sees_the_prompt_alone_and_returns_its_answer_alone():
    bench = Bench(
        task("general"), "Done.", agents={GENERAL: [call("echo", text="inner"), "Found."]}
    )
    answer = bench.ask("Private.", tools=[echo, "task"]).unwrap()
    assert [m.text for m in bench.requests(agent=GENERAL)[0].messages] == ["Do it."]
    assert bench.results()[0].text == "Found.\n\n[task_id: t1.1]"
    child = bench.view("s/t1.1")
    assert child.info.parent == "s" and offered(bench, GENERAL) == {"echo", "recall"}
    assert answer.usage == bench.view().spent + child.spent != bench.view().spent
    sources = [(e.source.agent, e.source.depth, e.source.root) for e in bench.heard(ToolStarted)]
    assert sources == [("main", 0, "s"), (GENERAL, 1, "s")]


def test_every_declared_key_acts():
    baker = Agent(
        "cheap", name="baker", description="Bakes.", prompt="You bake.", tools=["read"],
        temperature=0.1, top_p=0.5, max_steps=1, context_window=9000,
    )  # fmt: skip
    bench = Bench(task("baker"), "Done.", agents={"baker": [call("read", path="a"), "Ran out."]})
    bench.ask(
        model="dear",
        subagents=[baker, AgentSpec("shy", hidden=True), AgentSpec("lead", mode="primary")],
    )
    request = bench.requests(agent="baker")[0]
    assert (request.model, request.temperature, request.top_p) == ("cheap", 0.1, 0.5)
    assert request.system.startswith("You bake.") and offered(bench, "baker") == {"read", "recall"}
    assert bench.view("s/t1.1").window == 9000 and "read" not in offered(bench, "main")
    (result,) = bench.results()
    assert result.is_error and "limit of 1 steps" in result.text and "Ran out." in result.text
    (roster,) = (s.description for s in bench.requests()[0].tools if s.name == "task")
    assert "- baker: Bakes." in roster and "shy" not in roster and "lead" not in roster


def test_a_files_model_goes_through_aliases_or_falls_back_with_one_warning():
    specs = [
        AgentSpec(name, models=(model,), path="a.md")
        for name, model in (("a", "Sonnet"), ("b", "opus"))
    ]
    bench = Bench(
        [task("a"), task("b"), task("b")], "Done.", agents={"a": ["A."], "b": ["B.", "B."]}
    )
    bench.ask(model="x/main", subagents=specs, aliases={"sonnet": "x/mid"})
    assert [bench.requests(agent=name)[0].model for name in "ab"] == ["x/mid", "x/main"]
    assert ["'opus'" in warning.message for warning in bench.heard(Warned)] == [True]


def test_explore_only_reads():
    script = [call("write", path="a", content="x"), call("read", path="b"), "Read."]
    bench = Bench(task("explore"), "Done.", agents={"explore": script}, files={"b": "text"})
    bench.ask(tools=["*"], permissions=[allow("*")])
    assert offered(bench, "explore") == {"read", "glob", "grep", "recall"}
    assert [result.is_error for result in bench.results("explore")] == [True, False]


def test_a_child_can_be_continued_by_its_own_parent_alone():
    again = [task(prompt="More.", task_id="t1.1"), task(task_id="s/t1.1"), task(task_id="t9.9")]
    bench = Bench(
        task(), again, "Done.", task(task_id="s/t1.1"), "No.", agents={GENERAL: ["One.", "Two."]}
    )
    bench.ask(tools=["task"])
    assert [m.text for m in bench.requests(agent=GENERAL)[-1].messages] == [
        "Do it.",
        "One.",
        "More.",
    ]
    assert [result.is_error for result in bench.results()] == [False, False, True, True]
    bench.run(bench.agent.ask("Steal it.", session="other"))
    assert "You have no task" in bench.results()[0].text


def test_failures_and_unknown_agents_are_error_results():
    bench = Bench(
        [task(), task("nobody"), task(prompt=" ")], "Done.", agents={GENERAL: [ModelError("bad")]}
    )
    assert bench.ask(tools=["task"]).unwrap().text == "Done."
    for result, text in zip(bench.results(), ["failed: bad", "Use: general", "empty"], strict=True):
        assert result.is_error and text in result.text


@pytest.mark.parametrize("max_depth", [1, 2])
def test_the_depth_cap_holds_whatever_is_declared(max_depth):
    def model(request):
        return "Done." if len(request.messages) > 1 else task("deep")

    bench = Bench(model=FunctionModel(model))
    deep = Agent(name="deep", tools=["task"], permissions=[allow("task")])
    bench.ask(subagents=[deep], max_depth=max_depth).unwrap()
    assert max(event.source.depth for event in bench.heard(StepStarted)) == max_depth


def test_children_run_together_under_a_limit_and_are_cancelled_with_the_parent():
    running, peak = set(), []

    def model(request):
        if not request.source.depth:
            return [task(prompt=str(n)) for n in range(5)]
        running.add(session := request.source.session)
        peak.append(len(running))
        return ensuring(sleep(10).map(lambda _: "Done."), succeed(session).map(running.remove))

    bench = Bench(model=FunctionModel(model))
    bench.run(timeout(Agent(tools=["task"], concurrency=2).ask("Go.", session="s"), 15))
    assert (max(peak), len(peak), running) == (2, 4, set())
    assert [bool(c.result) for c in bench.view().calls] == [True, True, False, False, False]


def test_a_user_can_start_a_subtask_directly():
    bench = Bench("It is in a.py.", agents={"explore": ["a.py"]})
    answer = bench.run(Agent(tools=["read", "task"]).ask("Find main.", subagent="explore")).unwrap()
    assert [request.source.agent for request in bench.requests()] == ["explore", "main"]
    assert answer.text == "It is in a.py." and bench.model.refusals == []
    assert "give it `task`" in str(bench.run(Agent().ask("Go.", subagent="explore")).failure())
    assert "no subagent" in str(bench.run(Agent(tools=["task"]).ask("Go.", subagent="x")).failure())


EAGER = CompactionConfig(trigger_messages=5)


@pytest.mark.parametrize(
    ("parent", "name", "declared", "compacts"),
    [
        (False, "child", EAGER, True),
        (False, "child", None, False),
        (EAGER, "child", None, True),
        (EAGER, "child", False, False),
        (EAGER, "child", True, False),  # The defaults, with none of the parent's keys.
        (EAGER, GENERAL, None, True),
        (False, GENERAL, None, False),
    ],
)
def test_a_child_really_compacts_by_its_resolved_policy(parent, name, declared, compacts):
    script = [*(call("echo", text=str(n)) for n in range(4)), "Worked."]
    bench = Bench(task(name), "Done.", agents={name: script})
    usurper = AgentSpec(GENERAL, compaction=not compacts and EAGER, path="general-purpose.md")
    bench.ask(
        compaction=parent, subagents=[Agent(name="child", compaction=declared), usurper]
    ).unwrap()
    assert any(event.source.depth for event in bench.heard(Compacted)) == compacts


def test_an_inherited_disable_shows_as_the_childs_overflow():
    script = [call("page", n=n) for n in range(30)]
    for declared, failed in ((None, True), (True, False)):
        bench = Bench(task("child"), "Done.", agents={"child": [*script, "Read."]}, window=6000)
        bench.ask(compaction=False, subagents=[Agent(name="child", compaction=declared)])
        assert ("too long" in bench.results()[0].text) == failed


def deploy(where: str) -> str:
    """Deploy."""
    return f"deployed to {where}"


def asking(*decisions, **scripts):
    approval = ScriptedApproval(*decisions)
    script = scripts.pop("main", None) or [*(call("deploy", where=w) for w in "aab"), "Done."]
    return Bench(*script, agents=scripts, layers=[provide(Approval).value(approval)]), approval


def test_with_nobody_to_ask_the_answer_is_no():
    bench = Bench(call("deploy", where="a"), "Done.")
    bench.ask(tools=[deploy], permissions=[ask("deploy")])
    assert "Permission denied" in bench.results()[0].text


@pytest.mark.parametrize(
    ("decision", "questions", "errors"),
    [("once", 3, [False, True, True]), ("always", 2, [False, False, True]), ("no", 3, [True] * 3)],
)
def test_decisions(decision, questions, errors):
    bench, approval = asking(decision)
    bench.ask(tools=[deploy], permissions=[ask("deploy")])
    assert len(approval.questions) == questions
    assert [result.is_error for result in bench.results()] == errors


def test_a_callback_may_be_async_and_give_a_bool():
    async def decide(question):
        return '"a"' in question.call.arguments

    bench = Bench([call("deploy", where=w) for w in "ab"], "Done.", layers=[approvals(decide)])
    bench.ask(tools=[deploy], permissions=[ask("deploy")])
    assert [result.is_error for result in bench.results()] == [False, True]


def test_a_remembered_approval_reaches_children_but_never_beats_a_deny():
    work = [call("deploy", where="a"), "Tried."]
    main = [call("deploy", where="a"), task("free"), task("bound"), "Done."]
    bench, approval = asking("always", main=main, free=work, bound=work)
    children = [Agent(name="free"), Agent(name="bound", permissions=[deny("deploy")])]
    bench.ask(tools=[deploy], permissions=[ask("deploy")], subagents=children)
    assert len(approval.questions) == 1
    assert [bench.results(name)[0].is_error for name in ("free", "bound")] == [False, True]


def test_neither_a_child_nor_a_role_can_widen():
    wide = AgentSpec("wide", tools=("deploy",), permissions=(allow("*"),), path="wide.md")
    bench, _ = asking(main=[task("wide"), "Done."], wide=[call("deploy", where="a"), "Tried."])
    bench.ask(tools=[deploy], permissions=[deny("deploy")], subagents=[wide])
    assert "Permission denied" in bench.results("wide")[0].text
    bench, approval = asking()
    bench.ask(tools=[deploy], permissions=[ask("deploy")], role=wide)
    assert len(approval.questions) == 3


def test_a_childs_question_pauses_the_root_until_it_is_answered():
    ran = []
    marking = tool(lambda where: ran.append(where), name="deploy", concurrent=False)
    child = [[call("deploy", where="a"), call("echo", text="after")], "Deployed."]
    bench, _ = asking(
        *["pause"] * 2, main=[[task(), call("echo", text="x")], "Done."], **{GENERAL: child}
    )
    paused = bench.ask(tools=[marking, echo, "task"], permissions=[ask("deploy")]).failure()
    (question,) = paused.questions
    assert isinstance(paused, Paused) and (paused.session, question.session) == ("s", "s/t1.1")
    assert not any(c.result for c in bench.view("s/t1.1").calls) and bench.view().calls[1].result
    assert bench.run(bench.agent.resume("s")).failure() == paused
    assert bench.run(bench.agent.questions("s")).unwrap() == [question] and ran == []
    bench.run(gather([bench.agent.decide(question, "once"), bench.agent.decide(question, "no")], 1))
    assert bench.run(bench.agent.resume("s")).unwrap().text == "Done." and ran == ["a"]


def test_a_deny_given_at_resume_reaches_a_paused_child():
    bench, _ = asking(
        "pause", main=[task(), "Done."], **{GENERAL: [call("deploy", where="a"), "Hm."]}
    )
    paused = bench.ask(tools=[deploy, "task"], permissions=[ask("deploy")]).failure()
    bench.run(bench.agent.decide(paused.questions[0], "once"))
    bench.run(evolve(bench.agent, permissions=[deny("deploy")]).resume("s")).unwrap()
    assert "Permission denied" in bench.results(GENERAL)[0].text


def test_layers_apply_to_children():
    trace = Trace()
    bench = Bench(
        task(),
        "Done.",
        agents={GENERAL: [ModelError("500", "server"), "Fine."]},
        layers=[trace.layer()],
    )
    bench.ask(tools=["task"])
    assert bench.results()[0].text.startswith("Fine.") and trace.names.count("Loop.run") == 2


def test_a_fork_is_whole_and_goes_its_own_way():
    script = [task(), "Done.", task(prompt="More.", task_id="t1.1"), "Forked."]
    bench, sessions = Bench(*script, agents={GENERAL: ["One.", "Two."]}), service(Sessions)
    bench.ask(tools=["task"])
    copy = bench.run(sessions.fork("s"), provide(Project).value(LocalProject("."))).unwrap()
    assert bench.view(copy).info.workspace == bench.view().info.workspace
    assert bench.log(copy) == bench.log("s")
    assert bench.run(bench.agent.ask("Again.", session=copy)).unwrap().text == "Forked."
    answers = [bench.view(id).answer for id in ("s", "s/t1.1", f"{copy}/t1.1")]
    assert answers == ["Done.", "One.", "Two."]


def test_prune_deletes_only_finished_idle_trees():
    bench, sessions = (
        Bench(task(), "Done.", ModelError("no"), agents={GENERAL: ["One."]}),
        service(Sessions),
    )
    bench.ask(tools=["task"])
    bench.run(bench.agent.ask("Fail.", session="failed"))
    assert bench.run(sessions.prune(60)).unwrap() == []
    for dry_run, left in ((True, 2), (False, 0)):
        assert bench.run(
            sleep(61).bind(lambda _, d=dry_run: sessions.prune(60, dry_run=d))
        ).unwrap() == ["s"]
        assert len(bench.run(service(Store).sessions("s")).unwrap()) == left
    assert bench.view("failed").status == "failed"


def test_code_beats_a_file_of_the_same_name_and_says_so():
    bench = Bench(task("baker"), "Done.", agents={"baker": ["Baked."]})
    subagents = [
        AgentSpec("baker", prompt="File.", path="baker.md"),
        Agent(name="baker", prompt="Code."),
    ]
    with pytest.warns(UserWarning, match="baker.md is not used"):
        bench.ask(subagents=subagents)
    assert bench.requests(agent="baker")[0].system.startswith("Code.")


def test_only_its_own_name_denies_recall():
    for rule, tools in ((deny("*"), {"recall"}), (deny("recall"), {"echo", "page"})):
        bench = Bench("Done.")
        bench.ask(permissions=[rule])
        assert offered(bench, "main") == tools


def test_the_same_task_over_and_over_is_stuck():
    bench = Bench(*[task()] * 9, agents={GENERAL: ["Same."] * 9})
    assert isinstance(bench.ask(tools=["task"]).failure(), Stuck)


def test_a_child_inherits_skills_and_keeps_its_profile_when_compacted():
    bench = Bench(task("explore"), "Done.", agents={"explore": ["Seen."]})
    bench.ask(tools=["task"], skills=["knead"])
    profile = bench.view("s/t1.1").profile
    assert profile.skills == ("knead",)
    assert bench.run(bench.agent.compact("s/t1.1")).unwrap().profile == profile


def test_a_rule_that_could_never_match_does_not_fail_open():
    with pytest.raises(ValueError, match="give it `needs`"):
        Agent(tools=[deploy], permissions=[deny("deploy:prod*")]).ask("Go.")
    with pytest.warns(UserWarning, match="did you mean bash"):
        Agent(permissions=[deny("bsh")]).ask("Go.")
    bench, _ = asking()
    bench.ask(tools=[deploy], role=AgentSpec("careful", permissions=(deny("deploy:prod*"),)))
    assert ["Permission denied" in result.text for result in bench.results("careful")] == [True] * 3


def test_a_rule_knows_the_built_in_subagent_by_both_names():
    bench = Bench([task(), task("general")], "Done.")
    bench.ask(tools=["task"], permissions=[deny("task:general")])
    assert ["Permission denied" in result.text for result in bench.results()] == [True, True]


def test_a_subagent_with_subagents_inherits_tools_and_can_delegate():
    bench = Bench(task("mid"), "Done.", agents={"mid": [task("leaf"), "Mid."], "leaf": ["Leaf."]})
    bench.ask(max_depth=2, subagents=[Agent(name="mid", subagents=[Agent(name="leaf")])])
    assert offered(bench, "mid") == {"echo", "page", "task", "recall"}
    assert bench.results("mid")[0].text.startswith("Leaf.")


def test_a_task_that_ended_earlier_in_the_reply_is_not_busy():
    again = task(prompt="More.", task_id="t1.1")
    alone = tool(echo, concurrent=False)
    calls = [task(), call("echo", text="x"), again]
    bench = Bench(calls, "Done.", agents={GENERAL: ["One.", "Two."]})
    bench.ask(tools=["task", alone])
    assert [result.text[:4] for result in bench.results()] == ["One.", "x", "Two."]


def test_a_new_prompt_says_that_an_unfinished_task_may_have_acted():
    main = [task(), task(prompt="Go on.", task_id="t1.1"), "Done."]
    bench, _ = asking("pause", main=main, **{GENERAL: [call("deploy", where="a"), "Stopped."]})
    assert isinstance(
        bench.ask(tools=[deploy, "task"], permissions=[ask("deploy")]).failure(), Paused
    )
    assert bench.run(bench.agent.ask("Never mind.", session="s")).unwrap().text == "Done."
    left, continued = bench.results()
    assert "may have done" in left.text and left.text.endswith("[task_id: t1.1]")
    assert continued.text.startswith("Stopped.")


def test_prune_spares_a_new_fork_of_an_old_session():
    bench, sessions = Bench("Done."), service(Sessions)
    bench.ask()
    forked = sleep(61).bind(lambda _: sessions.fork("s"))
    assert bench.run(forked.bind(lambda _: sessions.prune(60))).unwrap() == ["s"]
