"""The system prompt: one opening for each model family, and the parts that follow it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import UTC, datetime

from attrs import evolve

from effectagent.domain import Environment, Instructions, Skill
from effectagent.rules import estimate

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


def family(model: str) -> str:
    """Name the built-in system prompt that suits a model. The provider's name plays no part."""
    id = model.lower().split("/", 1)[-1]
    return next((name for mark, name in _FAMILIES if re.search(mark, id)), "default")


def environment_part(environment: Environment, now: float, model: str, local: bool) -> str:
    """Only an agent with `local` tools needs the folder, which is otherwise a server's secret."""
    git = "yes" if environment.git else "no"
    folder = f"Working folder: {environment.folder}\nGit repository: {git}\n" if local else ""
    return (
        f"{folder}"
        f"Platform: {environment.platform}\n"
        f"Date: {datetime.fromtimestamp(now, UTC).date()}\n"
        f"Model: {model}"
    )


def without_folders(found: Iterable[Instructions]) -> list[Instructions]:
    return [evolve(each, origin=re.split(r"[/\\]", each.origin)[-1]) for each in found]


def instructions_part(found: Iterable[Instructions], label: str = "") -> str:
    texts = ((each.origin, each.text.strip()) for each in found)
    return "\n\n".join(f"Instructions from {label}{at}:\n{text}" for at, text in texts if text)


def skills_part(skills: Iterable[Skill]) -> str:
    lines = "".join(f"\n- {skill.name}: {skill.description}" for skill in skills)
    return lines and f"Skills. Load one with the skill tool when it suits the task:{lines}"


def memory_part(facts: Iterable[str], window: int) -> str:
    """The newest facts that fit the budget."""
    left = min(_MEMORY_TOKENS, window // 32)
    lines = ""
    for fact in facts:
        if (cost := estimate(fact) + 2) <= left:
            left -= cost
            lines += f"\n- {fact}"
    return lines and f"Remembered from earlier sessions:{lines}"
