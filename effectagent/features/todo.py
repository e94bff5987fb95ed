"""`todo`: a list that survives every compaction."""

from typing import Literal, TypedDict

from effectagent.domain import ToolError
from effectagent.features.function_tools.function import tool
from effectagent.kernel import effect
from effectagent.rules import Limits, estimate
from effectagent.services import ToolContext, ToolOutput

_MARKS = {"pending": " ", "active": ">", "done": "x"}


class Todo(TypedDict):
    text: str
    status: Literal["pending", "active", "done"]


@tool(read_only=True, repeatable=True, concurrent=False)
@effect
def todo(context: ToolContext, items: list[Todo]) -> ToolOutput:
    """Replace your to-do list. Use it for long tasks."""
    lines = "".join(f"\n[{_MARKS[item['status']]}] {item['text']}" for item in items)
    # No summary may shorten it, so it must never be what fills the window.
    if estimate(lines) > Limits(context.view).usable // 8:
        raise ToolError("The list is too long to keep in context. Use fewer, shorter items.")
    text = lines and f"To-do list:{lines}"
    return ToolOutput(text or "The list is empty.", pins={"todo": text})
