"""`skill` and `todo`, the tools whose results outlast every summary."""

from typing import Literal, TypedDict

from attrs import evolve

from effectagent.domain import Access, ToolError
from effectagent.features.function_tools.function import tool
from effectagent.kernel import Do, effect, service, succeed
from effectagent.rules import INSTRUCTIONS, Limits, estimate, has_skill
from effectagent.services import Project, ToolContext, ToolOutput

_MARKS = {"pending": " ", "active": ">", "done": "x"}
_project = service(Project)


@tool(name="skill", read_only=True, repeatable=True, needs=lambda name: [Access("skill", name)])
def _skill(context: ToolContext, name: str) -> Do[ToolOutput, ToolError]:
    """Load a skill's instructions."""
    skills = yield from _project.skills()
    names = [found.name for found in skills if has_skill(context.view.profile, found.name)]
    if name not in names:
        raise ToolError(f"No skill is named {name!r}. Your skills: {', '.join(names) or 'none'}.")
    body = yield from _project.skill(name)
    carried = f'Loaded skill: {name}, from skill(name="{name}")\n{body}'
    return ToolOutput(body, pins={f"{INSTRUCTIONS}skill:{name}": carried}, protected=True)


skill = evolve(
    _skill, offer=lambda p, listed: succeed(_skill.spec if "skill" in listed or p.skills else None)
)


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
