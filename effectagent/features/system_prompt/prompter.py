"""The system prompt: its parts are fetched together, and joined in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import frozen

from effectagent.core.run.profiles import has_skill
from effectagent.domain import Instructions, StoreError, ToolSpec, View, Warned
from effectagent.features.memory.facts import keys_of, known
from effectagent.features.system_prompt import parts as prompts
from effectagent.features.tool_search.shortlist import FINDER, finding_part
from effectagent.kernel import Clock, Do, Effect, effect, gather, service, succeed
from effectagent.rules import verdict
from effectagent.services import Events, Mcp, Memory, Project, Tools

_FACTS = 200


@frozen
class Prompter:
    project: Project
    mcp: Mcp
    memory: Memory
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
                lambda environment: prompts.environment_part(environment, now, profile.model, local)
            ),
            "instructions": self._instructions(view).map(
                lambda found: prompts.instructions_part(
                    found if local else prompts.without_folders(found)
                )
            ),
            "mcp": self.mcp.instructions().map(
                lambda servers: prompts.instructions_part(
                    (s for s in servers if not s.tools or offered.intersection(s.tools)),
                    "the MCP server ",
                )
            ),
            "search": succeed(finding_part(held) if held else ""),
            "skills": self.project.skills().map(
                lambda skills: prompts.skills_part(
                    s for s in skills if "skill" in offered and has_skill(profile, s.name)
                )
            ),
            "memory": known(keys_of(view.info.owner, view.info.workspace), _FACTS).map(
                lambda facts: prompts.memory_part(facts, window)
            ),
        }
        opening = profile.prompt.strip() or prompts.PROMPTS[prompts.family(profile.model)]
        texts = yield from gather(parts.values())
        return {"agent": opening} | {k: v for k, v in zip(parts, texts, strict=True) if v}

    @effect
    def _instructions(self, view: View) -> Do[list[Instructions]]:
        """An import is a read that nobody can be asked about."""
        kept = []
        for each in (yield from self.project.instructions()):
            if all(verdict(view.profile.rules, access) == "allow" for access in each.needs):
                kept.append(each)
            elif not view.profile.depth:
                problem = f"{each.origin} is not imported: a rule restricts reading it"
                yield from service(Events).emit(Warned(view.source, problem))
        return kept
