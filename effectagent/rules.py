"""The runtime's decisions as plain functions, to import and test with no interpreter."""

from effectagent.core.run.containment import mask
from effectagent.core.run.openings import Prompting
from effectagent.core.run.permissions import choices, matches, verdict
from effectagent.core.run.profiles import configuring, resolve_compaction
from effectagent.core.run.progress import answer_of
from effectagent.core.run.validity import history_problem
from effectagent.core.session.children import Delegation, child_id, delegations
from effectagent.core.session.clipping import PRUNE_MINIMUM, PRUNE_PROTECT, prune_plan
from effectagent.core.session.limits import overflow, trigger, usable
from effectagent.core.session.tokens import estimate, schema_text
from effectagent.features.compaction.cutting import Cut, chunks, cut_point, plan_cut
from effectagent.features.recall.search import searchable, terms
from effectagent.features.system_prompt.parts import family

__all__ = [
    "PRUNE_MINIMUM",
    "PRUNE_PROTECT",
    "Cut",
    "Delegation",
    "Prompting",
    "answer_of",
    "child_id",
    "choices",
    "chunks",
    "configuring",
    "cut_point",
    "delegations",
    "estimate",
    "family",
    "history_problem",
    "mask",
    "matches",
    "overflow",
    "plan_cut",
    "prune_plan",
    "resolve_compaction",
    "schema_text",
    "searchable",
    "terms",
    "trigger",
    "usable",
    "verdict",
]
