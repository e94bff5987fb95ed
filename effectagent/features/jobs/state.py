"""The limits on background jobs, and what the model is told of them."""

from __future__ import annotations

import json
from collections.abc import Sequence

from attrs import frozen

from effectagent.core.agent.profiles import TASK, child_id
from effectagent.core.session.carrying import repinned
from effectagent.domain import ToolSpec, Usage, View
from effectagent.domain.events import JobStatus
from effectagent.domain.log import Entry, Reaped, Spawned
from effectagent.domain.messages import NO_USAGE
from effectagent.domain.view import Changes, OpenCall
from effectagent.features.tool_search.shortlist import with_found

JOB = "job"  # The name of the built-in tool.
JOB_SUMMARY = "Read a background job's new output, wait for it, or stop it. No id lists them."
STARTERS = ("bash", TASK)
MAX_JOBS = 16  # In one session at a time.
_PIN = "background jobs"
_LABEL = 200
_LONGEST_NOTICE = 16_000  # Characters of a subagent's answer.


@frozen
class Ending:
    status: JobStatus
    detail: str  # Completes "Job t1.1 ...".
    text: str = ""  # A subagent's last words.
    usage: Usage = NO_USAGE


STOPPED = Ending("stopped", "was stopped")
LOST = Ending(
    "lost",
    "was lost, since the program that ran it has ended. It may or may not have finished, and "
    "after a crash it may still be running",
)
_OVERTAKEN = Ending(
    "stopped",
    "was stopped, since the user sent a new message first. It may have done some or all of the "
    "work",
)


def is_held_back(tool: ToolSpec, view: View) -> bool:
    """Unless an agent names `job`, its requests carry that tool only from its first job on."""
    if tool.description != JOB_SUMMARY:
        return False
    return JOB not in (*view.profile.tools, *view.found, *view.briefing.by_name)


def label(text: str) -> str:
    return " ".join(text[: 10 * _LABEL].split())[:_LABEL]


def children(view: View) -> dict[str, Spawned]:
    """The session's subagent jobs, by the id of the child's session."""
    return {child_id(view.info.id, job.task): job for job in view.jobs if job.task}


def is_waiting(view: View) -> bool:
    """Whether the model has had its say, and only its subagents keep the run from ending."""
    return view.history.ends_in_reply and not view.calls and bool(children(view))


def is_full(view: View, key: str) -> bool:
    """Earlier calls of the same reply count too, since they may be starting at this moment."""
    keys = {job.key for job in view.jobs}
    for each in view.calls:
        if each.key == key:
            break
        if each.result is None and _is_background(each):
            keys.add(each.key)
    return len(keys) >= MAX_JOBS


def _is_background(open_call: OpenCall) -> bool:
    return bool(json.loads(open_call.call.arguments).get("background"))


def named(job: Spawned) -> str:
    return f"{job.id} ({f'the subagent {job.agent}' if job.task else 'bash'}: {job.description})"


def listing(jobs: Sequence[Spawned]) -> str:
    lines = "".join(f"\n- {named(job)}" for job in jobs)
    return lines and f"[Background jobs that are running. Use the {JOB} tool on them.]{lines}"


def with_jobs(view: View, jobs: tuple[Spawned, ...]) -> Changes:
    """The list is pinned, so that every summary repeats it."""
    changes: Changes = {"jobs": jobs, "pins": repinned(view, _PIN, listing(jobs))}
    if JOB not in (*view.found, *view.briefing.by_name):
        changes["found"], changes["briefed"] = with_found(view.found, [JOB]), False
    return changes


def footer(job: Spawned) -> str:
    return f"\n\n[task_id: {job.task}]" if job.task else ""


def reaping(view: View, job: Spawned, ending: Ending, *, notice: bool = True) -> dict[str, Entry]:
    """The entry for a job's end. The model needs no notice of what a call of its own will say."""
    text, room = ending.text, min(_LONGEST_NOTICE, view.window // 4)
    if len(text) > room:
        text = f'{text[:room]}\n[Read the rest with {JOB}(id="{job.id}").]'
    said = f"[Not from the user: the background job {named(job)} {ending.detail}.]"
    said += f"\n{text}" * bool(text) + footer(job)
    entry = Reaped(job.key, ending.status, ending.detail, said * notice, ending.usage)
    return {f"reaped{job.key}-{view.length}": entry}


def overtaken(view: View) -> dict[str, Entry]:
    """The user has moved on, so the subagents of a run that was cut short must not go on."""
    entries: dict[str, Entry] = {}
    for job in children(view).values():
        entries |= reaping(view, job, _OVERTAKEN)
    return entries
