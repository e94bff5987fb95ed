"""The runtime's decisions as plain functions, to import and test with no interpreter."""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.core.run.containment import mask
    from effectagent.core.run.guards import without_thinking
    from effectagent.core.run.loop import call_tools
    from effectagent.core.run.openings import Prompting, configuring
    from effectagent.core.run.permissions import choices, has_skill, matches, verdict
    from effectagent.core.run.progress import answer_of
    from effectagent.core.run.replies import history_problem
    from effectagent.core.run.turns import request_for
    from effectagent.core.session.carrying import INSTRUCTIONS, carry
    from effectagent.core.session.events import pruned
    from effectagent.core.session.limits import Limits, trigger, usable
    from effectagent.core.session.owners import in_session
    from effectagent.core.session.rewinding import in_force
    from effectagent.core.session.rulings import edited, grant_of, is_granted
    from effectagent.core.session.sessions import id_problem
    from effectagent.core.session.shrinking import hide, is_path
    from effectagent.core.session.tokens import (
        estimate,
        fit,
        head_and_tail,
        message_of,
        schema_text,
        text_of,
    )
    from effectagent.core.session.unfinished import Delegation, child_id, delegations
    from effectagent.domain.messages import clean
    from effectagent.features.compaction.cutting import Cut, chunks, cut_point, plan_cut
    from effectagent.features.compaction.strategies import (
        PRUNE_MINIMUM,
        PRUNE_PROTECT,
        overflow,
        prune_plan,
    )
    from effectagent.features.profiles import resolve_compaction
    from effectagent.features.recall.search import searchable, terms
    from effectagent.features.system_prompt import family
else:
    __getattr__ = exports(
        __name__,
        {
            "core.run.containment": "mask",
            "core.run.loop": "call_tools",
            "core.run.openings": "Prompting configuring",
            "core.run.permissions": "choices has_skill matches verdict",
            "features.profiles": "resolve_compaction",
            "core.run.progress": "answer_of",
            "core.run.guards": "without_thinking",
            "core.run.turns": "request_for",
            "core.run.replies": "history_problem",
            "core.session.carrying": "INSTRUCTIONS carry",
            "core.session.unfinished": "Delegation child_id delegations",
            "core.session.shrinking": "hide is_path",
            "core.session.events": "pruned",
            "core.session.limits": "Limits trigger usable",
            "core.session.owners": "in_session",
            "core.session.rulings": "edited grant_of is_granted",
            "core.session.rewinding": "in_force",
            "core.session.sessions": "id_problem",
            "domain.messages": "clean",
            "core.session.tokens": "message_of estimate fit head_and_tail schema_text text_of",
            "features.compaction.cutting": "Cut chunks cut_point plan_cut",
            "features.compaction.strategies": "PRUNE_MINIMUM PRUNE_PROTECT overflow prune_plan",
            "features.recall.search": "searchable terms",
            "features.system_prompt": "family",
        },
    )

__all__ = [
    "INSTRUCTIONS",
    "PRUNE_MINIMUM",
    "PRUNE_PROTECT",
    "Cut",
    "Delegation",
    "Limits",
    "Prompting",
    "answer_of",
    "call_tools",
    "carry",
    "child_id",
    "choices",
    "chunks",
    "clean",
    "configuring",
    "cut_point",
    "delegations",
    "edited",
    "estimate",
    "family",
    "fit",
    "grant_of",
    "has_skill",
    "head_and_tail",
    "hide",
    "history_problem",
    "id_problem",
    "in_force",
    "in_session",
    "is_granted",
    "is_path",
    "mask",
    "matches",
    "message_of",
    "overflow",
    "plan_cut",
    "prune_plan",
    "pruned",
    "request_for",
    "resolve_compaction",
    "schema_text",
    "searchable",
    "terms",
    "text_of",
    "trigger",
    "usable",
    "verdict",
    "without_thinking",
]
