"""Facts that outlast a session, and `recall` over an owner's other sessions."""

import itertools
import re
import sqlite3
from contextlib import closing

import pytest

from effectagent import Agent, CompactionConfig, defaults, run_sync, tool
from effectagent.kernel import around, effect, gather, provide, service
from effectagent.services import OPERATOR, Memory, Model, Store
from effectagent.testing import FunctionModel, ScriptedModel, call, crash_everywhere, doubles

AGENT = Agent(tools=["memory"])


def obey(request):
    """A prompt such as "memory add=X" is a call. The answer is its result, or the system prompt."""
    last = request.messages[-1]
    if request.purpose != "turn":
        return "- Ann likes rye." if request.purpose == "memory" else "A summary."
    if hasattr(last, "call_id"):
        return last.text
    name, *arguments = re.split(r" (\w+)=", last.text)
    if name in ("memory", "recall", "task"):
        return call(name, **dict(zip(arguments[::2], arguments[1::2], strict=True)))
    return request.system if name == "system" else "Noted."


class Shop:
    def __init__(self, db, folder=None):
        self.world = defaults(db=db, workspace=folder).provide(Model, FunctionModel(obey))

    def do(self, work):
        return run_sync(work, self.world).unwrap()

    def say(self, text, session=None, owner="ann", agent=AGENT):
        return self.do(agent.ask(text, session=session, owner=owner or OPERATOR)).text

    def facts(self, owner="ann"):
        return self.do(AGENT.facts(owner=owner or OPERATOR))


@pytest.fixture
def shop():
    return Shop(None)


def test_an_agent_remembers_corrects_and_forgets(tmp_path):
    shop = Shop(tmp_path / "db")
    shop.say("memory add=Ann lives in\nOslo.")
    shop.say("memory add=ann lives in oslo")
    assert "\n- Ann lives in Oslo." in shop.say("system")
    assert "No fact reads so" in shop.say("memory add=Ann lives in Rome. remove=Oslo")
    shop.say("memory add=Ann lives in Bergen. remove=Ann lives in Oslo.")
    assert shop.say("memory") == "- Ann lives in Bergen." and "Oslo" not in shop.say("system")
    shop.say("memory remove=Ann lives in Bergen.")
    assert shop.facts() == []


@pytest.mark.parametrize("tools", [(), ["*"], [tool(lambda: "mine", name="memory")]])
def test_nothing_is_on_unless_it_is_named(shop, tools):
    shop.say("The walrus is in bay nine.")
    agent = Agent(tools=tools)
    shop.say("memory add=A fact.", agent=agent)
    assert shop.facts() == [] and "nine" not in shop.say("recall query=walrus", agent=agent)


def test_an_application_lists_adds_and_deletes_an_owners_facts_from_any_folder(tmp_path):
    (tmp_path / "other").mkdir()
    shop, office = Shop(tmp_path / "db", tmp_path), Shop(tmp_path / "db", tmp_path / "other")
    shop.say("memory add=One.")
    assert [office.do(AGENT.remember("Two.", owner="ann")) for _ in "12"] == [True, False]
    assert office.facts() == ["Two.", "One."] and "- Two." in shop.say("system", agent=Agent())
    assert [office.do(AGENT.forget("One.", owner=who)) for who in ("bob", "ann")] == [False, True]
    assert shop.facts() == ["Two."]
    shop.say("memory add=Of this folder.", owner=None)
    assert (shop.facts(None), office.facts(None)) == (["Of this folder."], [])


def test_a_fact_has_a_longest_length(shop):
    assert shop.do(AGENT.remember("x" * 500, owner="ann"))
    assert "1 to 500 characters" in shop.say(f"memory add={'y' * 501}")
    for fact in ("y" * 501, " "):
        with pytest.raises(ValueError, match="1 to 500"):
            AGENT.remember(fact)


@pytest.mark.parametrize("stranger", ["bob", "Ann", None])
def test_nothing_crosses_owners(shop, stranger):
    shop.say("memory add=The walrus is Ann's.", "s")
    for text in ("system", "memory", "recall query=walrus", "recall id=s:a1", "memory remove=x"):
        assert "Ann's" not in shop.say(text, owner=stranger)
    shop.say("memory remove=The walrus is Ann's.", owner=stranger)
    assert shop.facts() == ["The walrus is Ann's."] and shop.facts(stranger) == []


def test_recall_searches_and_reads_the_owners_other_sessions(shop):
    shop.say("The walrus is in bay nine.", "mon:day")
    shop.do(AGENT.fork("mon:day"))
    shop.say("The walrus is a secret.", "mon:day")
    shop.do(AGENT.rewind("mon:day"))
    shop.say("The bay is cold.")
    shop.do(AGENT.remember("A walrus eats clams.", owner="ann"))
    found = shop.say("recall query=Which bay has the walrus?")
    first = re.match(r'\[id="(\S+)" user, .*]\nThe walrus is in bay nine.', found)
    assert "[remembered]\nA walrus eats clams." in found
    assert "secret" not in found and found.count("nine") == 1
    assert shop.say(f"recall id={first[1]}") == "The walrus is in bay nine."
    assert shop.say("recall id=mon:day:a1") == "Noted."
    assert "No entry" in shop.say("recall id=mon:day:a2")


def test_a_long_entry_of_another_session_is_paged_under_its_full_id(shop):
    shop.say("A line.\n" * 3000, "old")
    id = re.search(r'id="(old:\S+)"', shop.say("recall query=line"))[1]
    assert f'[More: recall(id="{id}", offset=' in shop.say(f"recall id={id}")


def test_recall_reaches_the_newest_sessions(shop, monkeypatch):
    monkeypatch.setattr("effectagent.features.recall.tool.MAX_SESSIONS", 3)
    for n in range(3):
        shop.say(f"Walrus number{n}.")
    assert re.findall(r"number(\d)", shop.say("recall query=walrus")) == ["2", "1"]


def test_facts_that_differ_in_a_sign_are_all_kept(shop):
    facts = ["...", "-5 is the floor.", "5 is the floor."]
    for fact in facts:
        shop.do(AGENT.remember(fact, owner="ann"))
    assert shop.facts() == facts[::-1]


def test_a_rewind_takes_changes_back_and_a_redo_makes_them_again(shop):
    shop.do(AGENT.remember("Old.", owner="ann"))
    shop.say("memory add=First.", "s")
    shop.say("memory add=New. remove=Old.", "s")
    shop.say("memory add=Elsewhere.")
    shop.say("memory add=Elsewhere.", "s")
    shop.do(AGENT.rewind(shop.do(AGENT.fork("s")), 1))
    assert sorted(shop.facts()) == ["Elsewhere.", "First.", "New."]
    shop.do(AGENT.rewind("s", 2))
    assert sorted(shop.facts()) == ["Elsewhere.", "First.", "Old."]
    shop.do(AGENT.redo("s"))
    assert sorted(shop.facts()) == ["Elsewhere.", "First.", "New."]
    shop.do(AGENT.rewind("s", 1))
    assert "First." not in shop.say("system", "s") and len(shop.facts()) == 2


@pytest.mark.parametrize("first", "ab")
def test_a_fact_stands_until_all_who_stated_it_are_rewound(shop, first):
    shop.say("memory add=Ann is vegan.", "a")
    shop.say("memory add=ann is vegan", "b")
    shop.do(AGENT.rewind(first))
    assert shop.facts() == ["Ann is vegan."]
    shop.do(AGENT.rewind("ab".replace(first, "")))
    assert shop.facts() == []
    shop.do(AGENT.redo(first))
    assert shop.facts() == ["Ann is vegan."]


def test_a_rewind_leaves_what_the_application_has_stated_too(shop):
    shop.do(service(Memory).remember('"ann":', ["Before."]))
    shop.say("memory add=Before.", "s")
    shop.say("memory add=After.", "s")
    assert not shop.do(AGENT.remember("after", owner="ann"))
    shop.do(AGENT.rewind("s", 1))
    assert shop.facts() == ["After.", "Before."]
    assert shop.do(AGENT.forget("AFTER", owner="ann")) and shop.facts() == ["Before."]


@pytest.mark.parametrize("moment", range(3))
@pytest.mark.parametrize("fact", ["Old.", "New."])
def test_no_rewind_or_redo_brings_back_what_the_application_has_forgotten(shop, fact, moment):
    shop.do(AGENT.remember("Old.", owner="ann"))
    shop.say("memory add=New. remove=Old.", "s")
    for number, move in enumerate([AGENT.rewind, AGENT.redo] * 2):
        if number == moment:
            shop.do(AGENT.forget(fact, owner="ann"))
        shop.do(move("s"))
        assert shop.facts() == [
            each for each in [("Old.", "New.")[number % 2]] if each != fact or number < moment
        ]


def test_a_redo_leaves_out_what_another_session_has_removed(shop):
    shop.say("memory add=One.", "a")
    shop.say("memory remove=One.", "b")
    shop.do(AGENT.rewind("a"))
    shop.do(AGENT.redo("a"))
    assert shop.facts() == []
    shop.do(AGENT.rewind("b"))
    assert shop.facts() == ["One."]


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_nothing_is_left_of_a_fact_once_it_and_its_sessions_are_gone(tmp_path, order):
    shop = Shop(tmp_path / "db")
    shop.do(AGENT.remember("Old.", owner="ann"))
    shop.say("memory add=New. remove=Old.", "a")
    shop.say("memory remove=New.", "b")
    shop.say("memory add=New.", "c")
    shop.do(AGENT.rewind("c"))
    for session in order:
        shop.do(AGENT.delete(session))
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert db.execute("SELECT * FROM facts").fetchall() == []


def test_what_a_deleted_session_did_to_the_facts_is_final(shop):
    for session in "ab":
        shop.say("memory add=Both.", session)
    shop.say("memory add=Gone.", "a")
    shop.say("memory remove=Gone.", "b")
    shop.do(AGENT.delete("b"))
    for move in (AGENT.rewind("a", 1), AGENT.redo("a")):
        shop.do(move)
        assert shop.facts() == ["Both."]


def test_a_fact_that_is_stated_during_a_rewind_stays(shop):
    @around(Memory.forget)
    def racing(inner, workspace, facts):
        yield from AGENT.remember("One.", owner="ann")
        yield from inner.forget(workspace, facts)

    shop.say("memory add=One.", "s")
    shop.world = shop.world.add(racing)
    shop.do(AGENT.rewind("s"))
    assert shop.facts() == ["One."]


def test_an_application_reaches_what_was_flushed_in_another_folder(tmp_path):
    (tmp_path / "other").mkdir()
    shop, office = Shop(tmp_path / "db", tmp_path), Shop(tmp_path / "db", tmp_path / "other")
    config = CompactionConfig(flush_before_compact=True, trigger_messages=3, keep_messages=1)
    for text in ("Hello.", "More.", "Again."):
        shop.say(text, "s", agent=Agent(compaction=config))
    assert office.facts() == ["Ann likes rye."] and "rye" not in office.say("system")
    assert office.do(AGENT.forget("Ann likes rye.", owner="ann")) and shop.facts() == []


def test_remember_reads_few_facts_and_still_knows_an_old_one(shop):
    sizes = []

    @around(Memory.facts)
    def counting(inner, workspace, limit):
        return inner.facts(workspace, limit).map(lambda got: sizes.append(len(got)) or got)

    shop.world = shop.world.add(counting)
    adding = (AGENT.remember(f"Order {n}.", owner="ann") for n in range(120))
    assert all(shop.do(gather(adding, 1))) and not shop.do(AGENT.remember("order 0", owner="ann"))
    assert max(sizes) == 50
    assert sorted(shop.facts()) == sorted(f"Order {n}." for n in range(120))


def test_a_rewind_takes_back_what_a_subagent_or_a_flush_remembered(shop):
    config = CompactionConfig(flush_before_compact=True, trigger_messages=5, keep_messages=1)
    clerk = Agent(name="clerk", description="Keeps notes.", tools=["memory"])
    agent = Agent(subagents=[clerk], compaction=config)
    shop.world = shop.world.provide(Model, FunctionModel(delegating))
    for text in ("Hello.", "Delegate.", "Again."):
        shop.say(text, "s", agent=agent)
    assert sorted(shop.facts()) == ["Ann likes rye.", "From the clerk."]
    shop.do(agent.rewind("s", 2))
    assert shop.facts() == []


def delegating(request):
    if request.purpose == "turn" and request.messages[-1].text == "Delegate.":
        return call("task", agent="clerk", description="d", prompt="memory add=From the clerk.")
    return obey(request)


def test_a_memory_that_cannot_forget_says_so_and_bars_no_rewind(shop):
    class Own:
        def remember(self, workspace, facts):
            return service(Store).remember(workspace, facts)

        def facts(self, workspace, limit):
            return service(Store).facts(workspace, limit)

    shop.world = shop.world.add(provide(Memory).value(Own()))
    shop.say("memory add=One.", "s")
    assert "`forget` method" in str(run_sync(AGENT.forget("One.", owner="ann"), shop.world))
    assert "not taken back" in shop.do(AGENT.rewind("s")).warnings[0]


def test_a_crash_anywhere_leaves_a_correction_whole():
    @effect
    def work():
        yield from AGENT.ask("Go.", session="s")
        assert (yield from AGENT.facts()) == ["New."]

    script = call("memory", add="Old."), call("memory", add="New.", remove="Old."), "Done."
    crash_everywhere(work, lambda: doubles(ScriptedModel(*script)))
