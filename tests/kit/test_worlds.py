"""`worlds` finds each planted bug, blames no twin, and tells the shortest story."""

import os
import re
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import cache
from typing import Annotated, Literal
from uuid import UUID

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from effectagent import Agent, ToolContext, around, ask, ask_user, tool
from effectagent.kernel import fail, sleep
from effectagent.services import Tools
from effectagent.testing import ScriptedModel, World, call
from effectagent.testing.strategies import worlds
from tests.kit.planted import BUGS, Shop
from tests.support import echo, quick


def search(test, *, examples=200, number=0, shrink=False, **options):
    phases = [Phase.generate, *[Phase.shrink] * shrink]
    limits = settings(
        max_examples=examples,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        print_blob=False,
    )
    seed(number)(limits(given(worlds(**options))(test)))()


def failure(test, **options):
    """The lines of the story, and the test to paste."""
    with pytest.raises(AssertionError) as failed:
        search(test, shrink=True, **options)
    story, pasted = "\n".join(failed.value.__notes__).split("As a test of its own:")
    return re.findall(r"(?m)^ +\d+\. (.*)", story), pasted


@cache
def shrunk(bug):
    return failure(BUGS[bug](mended=False))


@pytest.mark.parametrize("number", quick(1, range(10)))
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_within_200_examples(bug, number):
    with pytest.raises(AssertionError) as failed:
        search(BUGS[bug](mended=False), number=number)
    assert not failed.value.args  # It is the test's own rule that broke, and no promise of ours.


@pytest.mark.parametrize("bug", BUGS)
def test_a_twin_is_not_blamed_in_a_short_search(bug):
    search(BUGS[bug](mended=True), examples=20)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(int(os.environ.get("TWIN_SEEDS", "1"))))
@pytest.mark.parametrize("bug", BUGS)
def test_a_twin_is_not_blamed(bug, number):
    search(BUGS[bug](mended=True), number=number)


# Where several agents share the choices, shrinking may leave one line too many.
SHORTEST = {
    "a_double_refund": 2,
    "a_tool_is_wrongly_repeatable": 3,
    "work_is_done_outside_a_step": 3,
    "a_check_and_an_act_race": 2,
    "two_tools_race": 2,
    "a_negative_amount": 1,
    "an_id_that_only_a_result_reveals": 2,
    "a_wrong_order_of_three_calls": 3,
    "a_second_tool_goes_round_an_approval": 1,
    "a_subagent_goes_round_an_approval": 3,
    "a_list_names_one_item_twice": 1,
    "a_crash_between_two_halves": 3,
    "two_customers_race": 3,
    "a_step_is_wrongly_repeatable": 6,
}


@pytest.mark.parametrize("bug", quick(3, SHORTEST))
def test_a_failure_shrinks_and_the_pasted_test_fails_until_the_bug_is_mended(bug):
    story, pasted = shrunk(bug)
    assert 0 < len(story) <= SHORTEST[bug], story

    def run(mended):
        test = BUGS[bug](mended)
        cells = (cell.cell_contents for cell in test.__closure__)
        names = test.__globals__ | dict(zip(test.__code__.co_freevars, cells, strict=True))
        exec(pasted, names)
        names["test_again"]()

    with pytest.raises(AssertionError, match=r"^$"):
        run(mended=False)
    if "approval" not in bug:
        run(mended=True)


def test_the_story_reads_as_what_happened():
    story, pasted = shrunk("a_tool_is_wrongly_repeatable")
    charge = "charge(card='4242', cents=500) runs, and gives 'Charged.'."
    assert story == [charge, "The process crashes just after charge, and is restarted.", charge]
    assert "mishaps={'charge #1': 'crash after'}" in pasted


def test_a_test_with_no_source_gets_its_world_alone():
    names = {"agent": Agent(tools=[echo])}
    exec("def test(world): world.run(agent.ask('Hi.')); assert not world.story.ran()", names)
    assert "def " not in (pasted := failure(names["test"])[1]) and "world = World(" in pasted


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


class Node(BaseModel):
    name: str = Field(pattern=r"^[a-z]{3}-\d{4}$")
    weight: float = Field(gt=0, le=5)
    children: list["Node"] = []
    parent: "Node | None" = None


def awkward(
    tree: Node,
    day: date,
    when: datetime,
    id: UUID,
    price: Decimal,
    size: Size,
    pair: tuple[int, str],
    tags: set[str],
    scores: dict[str, int],
    mode: Literal[1, "two"] | None,
    even: Annotated[int, Field(multiple_of=2, ge=10)],
    anything,
) -> str:
    return "Fits."


def test_the_worst_model_keeps_to_the_schemas():
    agent, results = Agent(tools=[awkward, ask_user]), []

    def test(world):
        assert world.run(agent.ask("Do it on 2031-02-03.", output=list[Node])).unwrap()
        results.extend(each.text for each in world.story.ran("awkward"))

    search(test, examples=25, calls=3, crashes=False, faults=False)  # So that no call is cut off.
    assert set(results) == {"Fits."}


def kinds_seen(**options):
    agent, seen = Agent(tools=[echo], permissions=[ask("echo")]), set()

    def test(world):
        world.run(agent.ask("Say hello.")).unwrap()
        seen.update(each.kind for each in world.story)

    search(test, examples=40, calls=4, **options)
    return seen


def test_each_part_can_be_fixed_or_turned_off():
    mishaps = {"delayed", "failed", "crashed"}
    assert kinds_seen() == {"ran", "approved", "refused", "paused", "said", *mishaps}
    calm = {"order": False, "faults": False, "crashes": False}
    assert kinds_seen(answers="no", **calm) == {"refused", "said"}
    model = ScriptedModel(call("echo", text="a"), "Done.")
    assert kinds_seen(model=model, answers=lambda _: True, **calm) == {"approved", "ran"}


def test_a_write_after_a_call_may_fail():
    def test(world):
        world.run(Agent(tools=[echo]).ask("Say hello."))
        assert not re.search(r"(?s)echo.*write to the store fails", str(world.story))

    with pytest.raises(AssertionError):
        search(test, calls=4)


@pytest.mark.parametrize("values", [["open sesame"], {"text": st.just("open sesame")}])
def test_the_user_can_add_values_layers_and_files(values):
    @around(Tools.run)
    def door(inner, call, context):
        assert "open sesame" not in call.arguments, "opened"
        return inner.run(call, context)

    def test(world):
        assert world.files["a.txt"] == "rye"
        world.run(Agent(tools=[echo]).ask("Knock."))

    with pytest.raises(AssertionError, match="opened"):
        search(test, values=values, layers=[door], files={"a.txt": "rye"})


def test_a_world_runs_any_effect_and_keeps_its_sessions():
    agent = Agent(tools=[echo])

    def test(world):
        assert world.run(sleep(5).map(lambda _: 1)).unwrap() == 1
        assert isinstance(world.run(fail(KeyError())).failure(), KeyError)
        for prompt in ("One.", "Two."):
            world.run(agent.ask(prompt, session="s")).unwrap()
        said = world.run(agent.history("s")).unwrap()
        assert [each.text for each in said if each.role == "user"] == ["One.", "Two."]

    search(test, examples=30, calls=2)


def test_a_session_that_is_deleted_is_not_lost_and_its_id_is_free():
    agent = Agent(tools=[echo])
    world = World(ScriptedModel(*[call("echo", text="a"), "Done."] * 2))
    for prompt in ("One.", "Two."):
        world.run(agent.ask(prompt, session="s")).unwrap()
        world.run(agent.delete("s")).unwrap()
    assert world.story.names == ["ran echo"] * 2


def test_a_run_that_never_began_is_no_pass():
    def look(context: ToolContext[Shop]) -> None: ...

    with pytest.raises(AssertionError, match=r"never began.*deps="):
        World().run(Agent(deps=Shop, tools=[tool(look)]).ask("Look."))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="values takes lists"):
        worlds(values={"order": "A7"})
    with pytest.raises(ValueError, match="'explode' is no mishap"):
        World(mishaps={"pay #1": "explode"})
    with pytest.raises(TypeError, match="expected an effect"):
        World().run(Agent())
