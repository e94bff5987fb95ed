"""The entries that start a run, or take one up again."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from itertools import takewhile

from attrs import frozen

from effectagent.agent.calls import INTERRUPTED, was_cut_off
from effectagent.domain import (
    AssistantMessage,
    ModelError,
    Profile,
    Reply,
    ToolCall,
    UserMessage,
    View,
)
from effectagent.domain.log import (
    Began,
    Configured,
    Entry,
    Hidden,
    Nudged,
    Prompted,
    Replied,
    Sound,
)
from effectagent.domain.view import OpenCall
from effectagent.rules.profiles import TASK, task_of
from effectagent.rules.replies import refusal

_OVERTAKEN = "Not finished: the user sent a new message first."
# A filter on the model's output says nothing against what it was sent.
_FILTERED = re.compile(
    r"(?is)(?!.*output).*(content.{0,20}(policy|filter|risk)|usage polic|high risk)"
)


@frozen
class Resuming:
    profile: Profile

    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        entries = configuring(view, self.profile) if view.answer is None else {}
        anew = view.failure or (view.reopened and view.answer is None)
        return {**entries, f"began{view.length}": Began()} if anew else entries


@frozen
class Prompting:
    profile: Profile
    id: str
    message: UserMessage
    subagent: str | None = None  # Hand the prompt straight to it.

    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        entries = Sound()
        for left in view.calls:  # The user has moved on, so these must not run after all.
            if left.result is None:
                entries |= refusal(left.key, left.call, _abandoned(left))
        if self.profile.model == view.profile.model and (ids := _rejected(view)):
            entries[f"hide{view.length}"] = Hidden(ids)
        entries |= configuring(view, self.profile)
        entries |= {self.id: Prompted(self.message), f"began-{self.id}": Began()}
        if self.subagent is not None:
            text = self.message.text
            arguments = {"description": text[:40], "agent": self.subagent, "prompt": text}
            number = view.replies + 1
            call = ToolCall(f"task_{number}", TASK, json.dumps(arguments, ensure_ascii=False))
            reply = Reply(AssistantMessage("", (call,)))
            entries[f"a{number}"] = Replied(reply, view.length + len(entries))
        return entries


@frozen
class Correcting:
    """Sends a finished run back to work, with its request still the active one."""

    text: str

    def __call__(self, view: View, /) -> Mapping[str, Entry]:
        return {f"n{view.length}": Nudged(self.text)}


def _abandoned(left: OpenCall) -> str:
    if (task := task_of(left)) and not left.question:
        return (
            f"{_OVERTAKEN} The subagent may have done some or all of the work: "
            f"check before you repeat it.\n\n[task_id: {task}]"
        )
    return INTERRUPTED if was_cut_off(left) else _OVERTAKEN


def _rejected(view: View) -> tuple[str, ...]:
    """One bad picture or filtered text would make the provider reject every later request."""
    if type(view.failure) is not ModelError or view.failure.kind != "invalid":
        return ()
    unseen = takewhile(lambda item: item.position and not item.is_reply, reversed(view.history))
    if _FILTERED.match(view.failure.message):
        return tuple(item.id for item in unseen)
    return tuple(item.id for item in unseen if getattr(item.message, "images", ()))


def configuring(view: View, profile: Profile) -> dict[str, Entry]:
    if view.source.session and profile == view.profile:
        return {}
    return {f"profile{view.length}": Configured(profile)}
