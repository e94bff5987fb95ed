"""The subagents that an agent can call: those that it declares, and two that are built in."""

from collections.abc import Iterable, Mapping, Sequence

from effectagent import deny
from effectagent.domain import Access, AgentSpec
from effectagent.rules import estimate

TASK = "task"  # The name of the built-in tool that delegates.
GENERAL = AgentSpec("general-purpose", "Takes on any task of several steps.", mode="subagent")
EXPLORE = AgentSpec(
    "explore",
    "Searches and reads files. Changes nothing.",
    "You explore files for another agent. Search and read until you can answer, then report "
    "what you found, briefly, with paths. You cannot change anything.",
    mode="subagent",
    tools=("read", "glob", "grep"),
    permissions=(deny("edit"), deny("bash")),
)
RESERVED = (GENERAL.name, "general")
_DESCRIPTION = 300
_ROSTER_TOKENS = 3000


def roster(declared: Iterable[AgentSpec]) -> Mapping[str, AgentSpec]:
    """Every agent by name. The first of a name wins, and `general-purpose` cannot be replaced."""
    found = dict.fromkeys(RESERVED, GENERAL)
    for spec in (*declared, EXPLORE):
        found.setdefault(spec.name, spec)
    return found


def subagents(declared: Iterable[AgentSpec]) -> list[AgentSpec]:
    """Those that the model is told of."""
    specs = {spec.name: spec for spec in roster(declared).values()}
    return [spec for spec in specs.values() if spec.mode != "primary" and not spec.hidden]


def task_access(spec: AgentSpec) -> Access:
    alias = RESERVED[1] if spec is GENERAL else ""
    return Access(TASK, spec.name, "ask" if spec.url else "allow", alias=alias)


def roster_text(agents: Sequence[AgentSpec]) -> str:
    """The subagents, for the description of `task`. A long list gets shorter descriptions."""
    text = ""
    for length in (_DESCRIPTION, _DESCRIPTION // 4, 0):
        notes = ((spec.name, " ".join(spec.description.split())[:length]) for spec in agents)
        text = "".join(f"\n- {name}: {note}".removesuffix(": ") for name, note in notes)
        if estimate(text) <= _ROSTER_TOKENS:
            break
    return text
