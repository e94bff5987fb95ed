"""The runtime's decisions as plain functions, to import and test with no interpreter."""

from effectagent.core.agent.profiles import resolve_compaction
from effectagent.core.run.permissions import verdict
from effectagent.core.run.validity import history_problem
from effectagent.core.session.clipping import PRUNE_MINIMUM, PRUNE_PROTECT, prune_plan
from effectagent.core.session.limits import overflow, trigger, usable
from effectagent.core.session.tokens import estimate
from effectagent.features.compaction.cutting import Cut, chunks, cut_point, plan_cut
from effectagent.features.recall.search import searchable, terms
from effectagent.features.system_prompt.parts import family

__all__ = [
    "PRUNE_MINIMUM",
    "PRUNE_PROTECT",
    "Cut",
    "chunks",
    "cut_point",
    "estimate",
    "family",
    "history_problem",
    "overflow",
    "plan_cut",
    "prune_plan",
    "resolve_compaction",
    "searchable",
    "terms",
    "trigger",
    "usable",
    "verdict",
]
