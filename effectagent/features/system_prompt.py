"""The system prompt: an opening for each model family, and the parts that follow it in order."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from attrs import evolve, frozen

from effectagent.domain import Environment, Instructions, Skill, StoreError, ToolSpec, View, Warned
from effectagent.features.memory import keys_of, known
from effectagent.features.tool_search import FINDER, finding_part
from effectagent.kernel import Clock, Do, Effect, effect, gather, service, succeed
from effectagent.rules import estimate, has_skill, verdict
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

_MEMORY_TOKENS = 1000
_FACTS = 200


def family(model: str) -> str:
    """Name the built-in system prompt that suits a model. The provider's name plays no part."""
    id = model.lower().split("/", 1)[-1]
    return next((name for mark, name in _FAMILIES if re.search(mark, id)), "default")


def _environment_part(environment: Environment, now: float, model: str, local: bool) -> str:
    """Only an agent with `local` tools needs the folder, which is otherwise a server's secret."""
    git = "yes" if environment.git else "no"
    folder = f"Working folder: {environment.folder}\nGit repository: {git}\n" if local else ""
    return (
        f"{folder}"
        f"Platform: {environment.platform}\n"
        f"Date: {datetime.fromtimestamp(now, UTC).date()}\n"
        f"Model: {model}"
    )


def _instructions_part(found: Iterable[Instructions], label: str = "") -> str:
    texts = ((each.origin, each.text.strip()) for each in found)
    return "\n\n".join(f"Instructions from {label}{at}:\n{text}" for at, text in texts if text)


def _skills_part(skills: Iterable[Skill]) -> str:
    lines = "".join(f"\n- {skill.name}: {skill.description}" for skill in skills)
    return lines and f"Skills. Load one with the skill tool when it suits the task:{lines}"


def _memory_part(facts: Iterable[str], window: int) -> str:
    """The newest facts that fit the budget."""
    left = min(_MEMORY_TOKENS, window // 32)
    lines = ""
    for fact in facts:
        if (cost := estimate(fact) + 2) <= left:
            left -= cost
            lines += f"\n- {fact}"
    return lines and f"Remembered from earlier sessions:{lines}"


@frozen
class Prompter:
    project: Project
    mcp: Mcp
    clock: Clock

    @effect
    def build(
        self, view: View, tools: Sequence[ToolSpec], window: int
    ) -> Do[dict[str, str], StoreError]:
        profile = view.profile
        # Tools that are held back count too, so that finding one leaves the prompt as it is.
        held = (yield from service(Tools).offer(profile)) if FINDER in tools else ()
        offered = {tool.name for tool in (*tools, *held)}
        local = any(tool.local for tool in (*tools, *held))
        now = yield from self.clock.now()
        parts: dict[str, Effect[str, StoreError]] = {
            "environment": self.project.environment().map(
                lambda environment: _environment_part(environment, now, profile.model, local)
            ),
            "instructions": self._instructions(view, local).map(_instructions_part),
            "mcp": self.mcp.instructions().map(
                lambda servers: _instructions_part(
                    (s for s in servers if not s.tools or offered.intersection(s.tools)),
                    "the MCP server ",
                )
            ),
            "search": succeed(finding_part(held) if held else ""),
            "skills": self.project.skills().map(
                lambda skills: _skills_part(
                    s for s in skills if "skill" in offered and has_skill(profile, s.name)
                )
            ),
            "memory": known(keys_of(view.info.owner, view.info.workspace), _FACTS).map(
                lambda facts: _memory_part(facts, window)
            ),
        }
        opening = profile.prompt.strip() or PROMPTS[family(profile.model)]
        texts = yield from gather(parts.values())
        return {"agent": opening} | {k: v for k, v in zip(parts, texts, strict=True) if v}

    @effect
    def _instructions(self, view: View, local: bool) -> Do[list[Instructions]]:
        """An import is a read that nobody can be asked about."""
        kept = []
        for each in (yield from self.project.instructions()):
            if all(verdict(view.profile.rules, access) == "allow" for access in each.needs):
                name = each.origin if local else re.split(r"[/\\]", each.origin)[-1]
                kept.append(evolve(each, origin=name))
            elif not view.profile.depth:
                problem = f"{each.origin} is not imported: a rule restricts reading it"
                yield from service(Events).emit(Warned(view.source, problem))
        return kept
