"""A history remembers how far it was found valid, and that changes no verdict."""

from hypothesis import example, given
from hypothesis import strategies as st

from effectagent.domain import AssistantMessage, Item, ToolCall, ToolResult, UserMessage
from effectagent.domain.history import History
from effectagent.rules import history_problem

ASK, ANSWER = UserMessage("Go."), AssistantMessage("Done.")


def step(id):
    return [AssistantMessage("", (ToolCall(id, "look", "{}"),)), ToolResult(id, "look", "Fine.")]


pieces = st.sampled_from([[ASK], [ANSWER], [UserMessage("")], *map(step, "abc"), step("a")[:1]])
messages = st.lists(pieces, max_size=6).map(lambda some: [m for each in some for m in each])


@given(messages, messages, st.lists(st.integers(0, 13)))
@example(step("a") * 2, [], [2, 4, 2])
@example(step("a"), step("a"), [2, 2])
def test_versions_checked_in_any_order_get_the_verdicts_of_plain_lists(said, then, order):
    versions = [History([Item("0", ASK, 1)])]
    for message in said:
        versions.append(versions[-1].plus([Item("1", message, 1)]))
    for at in order:
        shared = versions[at % len(versions)].messages
        assert history_problem(shared) == history_problem(list(shared))
        assert history_problem(shared, then) == history_problem([*shared, *then])
