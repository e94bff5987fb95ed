"""The runtime's decisions as plain functions, to import and test with no interpreter."""

from typing import TYPE_CHECKING

from effectagent.lazy import export

if TYPE_CHECKING:
    from effectagent.core.run.calls import seen_by as seen_by
    from effectagent.core.run.containment import mask as mask
    from effectagent.core.run.guards import without_thinking as without_thinking
    from effectagent.core.run.loop import call_tools as call_tools, request_for as request_for
    from effectagent.core.run.openings import Prompting as Prompting, configuring as configuring
    from effectagent.core.run.permissions import choices as choices, matches as matches
    from effectagent.core.run.permissions import verdict as verdict
    from effectagent.core.run.progress import answer_of as answer_of
    from effectagent.core.run.replies import history_problem as history_problem
    from effectagent.core.run.runs import run_on as run_on, run_prompt as run_prompt
    from effectagent.core.session.carrying import INSTRUCTIONS as INSTRUCTIONS, carry as carry
    from effectagent.core.session.events import pruned as pruned
    from effectagent.core.session.limits import Limits as Limits, trigger as trigger
    from effectagent.core.session.limits import usable as usable
    from effectagent.core.session.rewinding import in_force as in_force, take_back as take_back
    from effectagent.core.session.rulings import edited as edited, grant_of as grant_of
    from effectagent.core.session.rulings import is_granted as is_granted
    from effectagent.core.session.sessions import id_problem as id_problem
    from effectagent.core.session.shrinking import hide as hide, is_path as is_path
    from effectagent.core.session.tokens import estimate as estimate, fit as fit
    from effectagent.core.session.tokens import head_and_tail as head_and_tail
    from effectagent.core.session.tokens import message_of as message_of, schema_text as schema_text
    from effectagent.core.session.tokens import text_of as text_of
    from effectagent.core.session.unfinished import Delegation as Delegation, child_id as child_id
    from effectagent.core.session.unfinished import delegations as delegations
    from effectagent.domain.messages import clean as clean
    from effectagent.domain.patches import patched as patched
    from effectagent.features.compaction.cutting import Cut as Cut, chunks as chunks
    from effectagent.features.compaction.cutting import cut_point as cut_point, plan_cut as plan_cut
    from effectagent.features.compaction.strategies import PRUNE_MINIMUM as PRUNE_MINIMUM
    from effectagent.features.compaction.strategies import PRUNE_PROTECT as PRUNE_PROTECT
    from effectagent.features.compaction.strategies import overflow as overflow
    from effectagent.features.compaction.strategies import prune_plan as prune_plan
    from effectagent.features.nesting import in_session as in_session
    from effectagent.features.profiles import resolve_compaction as resolve_compaction
    from effectagent.features.recall.search import searchable as searchable, terms as terms
    from effectagent.features.system_prompt import family as family, has_skill as has_skill

export(__name__)
