"""The system prompt: an opening for each model family, and the parts that follow it in order."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from attrs import evolve

from effectagent.domain import Access, Instructions, Profile, StoreError, ToolSpec, View, Warned
from effectagent.features.memory import keys_of, known
from effectagent.features.tool_search import FINDER, finding_part
from effectagent.kernel import Clock, Do, Effect, effect, gather, service
from effectagent.rules import estimate, matches, verdict
from effectagent.services import Events, Mcp, Project, Tools

_BASE = (
    "You are a capable agent. Use your tools to find things out rather than guessing. "
    "When the task is done, answer briefly and say what you could not do."
)

PROMPTS = {
    "default": _BASE,
    "anthropic": f"{_BASE} Make independent tool calls together, in one reply. Do what was asked "
    "and no more: add no files, features or refactoring on your own. Your context is compacted "
    "as needed, so never cut work short to save room.",
    "beast": f"{_BASE} Keep going until the task is wholly solved. Do not end your turn with a "
    "plan, a promise or a question that a tool could answer: if you say that you will do "
    "something, make that call in the same reply. After a failure, try another way. Check the "
    "result before you finish.",
    "gpt": f"{_BASE} Gather only the context that you need, then act. Where the request is "
    "unclear, take the most reasonable reading, say which, and carry on without asking for "
    "confirmation. Write plain prose with little formatting.",
    "codex": f"{_BASE} Change files with the tools that you are given, never with patch text in a "
    "reply. Leave changes that you did not make alone. Run the relevant checks, and report the "
    "outcome with file paths, without announcing each step first.",
    "gemini": f"{_BASE} Make real tool calls: never print one as code or text. Read a file before "
    "you edit it, and copy the text to replace exactly. Follow the conventions that you find. "
    "If a call fails twice, change your approach instead of repeating it.",
    "kimi": f"{_BASE} Text in your reply changes nothing: act through tool calls, with arguments "
    "that follow each schema exactly. Make the smallest change that works. Answer in the user's "
    "language.",
}

_FAMILIES = (  # The first match wins.
    (r"gpt-4|(?<![a-z0-9])o[13-9](?![a-z0-9])", "beast"),
    (r"gpt.*codex|codex.*gpt", "codex"),
    (r"gpt", "gpt"),
    (r"gemini-", "gemini"),
    (r"claude", "anthropic"),
    (r"kimi", "kimi"),
)
_SKILLS = "Skills. Load one with the skill tool when it suits the task:"
_MEMORY_TOKENS, _FACTS = 1000, 200
_Parts = dict[str, str]
_project = service(Project)


def family(model: str) -> str:
    """Name the built-in system prompt that suits a model. The provider's name plays no part."""
    id = model.lower().split("/", 1)[-1]
    return next((name for mark, name in _FAMILIES if re.search(mark, id)), "default")


class Prompter:
    @effect
    def build(self, view: View, tools: Sequence[ToolSpec], window: int) -> Do[_Parts, StoreError]:
        profile, keys = view.profile, keys_of(view.info.owner, view.info.workspace)
        # Tools that are held back count too, so that finding one leaves the prompt as it is.
        held = (yield from service(Tools).offer(profile)) if FINDER in tools else ()
        offered = {tool.name for tool in (*tools, *held)}
        # Only an agent with local tools needs the folder, which is otherwise a server's secret.
        local = any(tool.local for tool in (*tools, *held))
        today = datetime.fromtimestamp((yield from service(Clock).now()), UTC).date()
        asking: list[Effect[Any, StoreError]] = [_project.environment(), _instructions(view, local)]
        asking += [service(Mcp).instructions(), _project.skills(), known(keys, _FACTS)]
        here, instructions, servers, skills, facts = yield from gather(asking)

        folder = f"Working folder: {here.folder}\nGit repository: {'yes' if here.git else 'no'}\n"
        servers = [each for each in servers if not each.tools or offered.intersection(each.tools)]
        skills = [each for each in skills if "skill" in offered and has_skill(profile, each.name)]
        listed = "".join(f"\n- {each.name}: {each.description}" for each in skills)
        setting = f"Platform: {here.platform}\nDate: {today}\nModel: {profile.model}"
        parts = {
            "agent": profile.prompt.strip() or PROMPTS[family(profile.model)],
            "environment": folder * local + setting,
            "instructions": _quoted(instructions),
            "mcp": _quoted(servers, "the MCP server "),
            "search": finding_part(held) if held else "",
            "skills": listed and _SKILLS + listed,
            "memory": _remembered(facts, min(_MEMORY_TOKENS, window // 32)),
        }
        return {name: text for name, text in parts.items() if text}


@effect
def _instructions(view: View, local: bool) -> Do[list[Instructions]]:
    """An import is a read that nobody can be asked about."""
    kept = []
    for each in (yield from _project.instructions()):
        if all(verdict(view.profile.rules, access) == "allow" for access in each.needs):
            kept.append(each if local else evolve(each, origin=re.split(r"[/\\]", each.origin)[-1]))
        elif not view.profile.depth:
            problem = f"{each.origin} is not imported: a rule restricts reading it"
            yield from service(Events).emit(Warned(view.source, problem))
    return kept


def _quoted(found: Iterable[Instructions], label: str = "") -> str:
    texts = ((each.origin, each.text.strip()) for each in found)
    return "\n\n".join(f"Instructions from {label}{at}:\n{text}" for at, text in texts if text)


def _remembered(facts: Iterable[str], tokens: int) -> str:
    """The newest facts that fit."""
    lines = ""
    for fact in facts:
        if (cost := estimate(fact) + 2) <= tokens:
            lines, tokens = f"{lines}\n- {fact}", tokens - cost
    return lines and f"Remembered from earlier sessions:{lines}"


def has_skill(profile: Profile, name: str) -> bool:
    """Say whether an agent may load the skill of this name."""
    listed = profile.skills is None or any(matches(pattern, name) for pattern in profile.skills)
    return listed and verdict(profile.rules, Access("skill", name)) != "deny"
