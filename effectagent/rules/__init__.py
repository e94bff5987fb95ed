"""The runtime's decisions as plain functions, to import and test with no interpreter."""

from effectagent.rules.clipping import PRUNE_MINIMUM, PRUNE_PROTECT, prune_plan
from effectagent.rules.cutting import Cut, chunks, cut_point, plan_cut
from effectagent.rules.limits import overflow, trigger, usable
from effectagent.rules.permissions import verdict
from effectagent.rules.profiles import resolve_compaction
from effectagent.rules.prompts import family
from effectagent.rules.search import searchable, terms
from effectagent.rules.tokens import estimate
from effectagent.rules.validity import history_problem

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
