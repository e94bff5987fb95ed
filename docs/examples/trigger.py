"""A layer that also compacts whenever the agent has finished a chapter. Needs no key."""

from effectagent import Agent, around, run_pure
from effectagent.domain import ToolResult, View
from effectagent.kernel import Effect, succeed
from effectagent.services import Compaction
from effectagent.testing import ScriptedModel, call, doubles


@around(Compaction.is_overflow)
def between_chapters(inner: Compaction, view: View) -> Effect[bool]:
    last = view.history[-1].message
    finished = isinstance(last, ToolResult) and last.name == "finish_chapter"
    is_on = view.profile.compaction.config is not None
    if is_on and finished and len(view.history) > 8:
        return succeed(True)
    return inner.is_overflow(view)  # The usual triggers still hold.


def write_page(number: int) -> str:
    """Write one page."""
    return f"Page {number} is written."


def finish_chapter() -> str:
    """Say that a chapter is done."""
    return "Noted."


chapter = [*(call("write_page", number=n) for n in range(4)), call("finish_chapter")]
model = ScriptedModel(*chapter, *chapter, "The book is done.")
agent = Agent(tools=[write_page, finish_chapter])
answer = run_pure(agent.ask("Write two chapters."), doubles(model).add(between_chapters)).unwrap()
print(answer.text, f"({answer.compactions} compactions)")
