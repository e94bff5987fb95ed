"""How a job ends, and what the model is told of that."""

from typing import Literal

from attrs import frozen

from effectagent.domain import Usage, View
from effectagent.domain.log import Entry, Reaped, Spawned

JOB = "job"  # The name of the built-in tool.
_LONGEST_NOTICE = 16_000  # Characters of a subagent's answer.


@frozen
class Ending:
    status: Literal["done", "failed", "stopped", "lost"]
    detail: str  # Completes "Job t1.1 ...".
    text: str = ""  # A subagent's last words.
    usage: Usage = Usage()


STOPPED = Ending("stopped", "was stopped")
LOST = Ending(
    "lost",
    "was lost, since the program that ran it has ended. It may or may not have finished, and "
    "after a crash it may still be running",
)


def reaping(view: View, job: Spawned, ending: Ending, *, notice: bool = True) -> dict[str, Entry]:
    """The entry for a job's end. The model needs no notice of what a call of its own will say."""
    text, room = ending.text, min(_LONGEST_NOTICE, view.window // 4)
    if len(text) > room:
        text = f'{text[:room]}\n[Read the rest with {JOB}(id="{job.id}").]'
    said = job.notice(ending.detail, text) * notice
    entry = Reaped(job.key, ending.status, ending.detail, said, ending.usage)
    return {f"reaped{job.key}-{view.length}": entry}
