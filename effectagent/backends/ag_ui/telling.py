"""Our events as AG-UI's. Whatever one of them opens, such as a message, a later one closes."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any
from uuid import uuid4

from ag_ui import core as ui
from attrs import Factory, define

from effectagent import domain as ours
from effectagent.features.code import INNER
from effectagent.features.state import below

Told = Iterator[ui.BaseEvent]


def call_id(root: str, session: str, id: str) -> str:
    """A call's id is unique only in its own session, so a subagent's gets that session's path."""
    return id if session == root else f"{session.removeprefix(root)[1:]}/{id}"


def result_id(call: str) -> str:
    return f"result-{call}"


@define
class _Speaker:
    """What is open of one agent's reply."""

    run: str | None = None  # A subagent's id for this piece of its work.
    message: str = ""
    text: str = ""  # What has been sent of that message.
    reasoning: str = ""

    def own(self, events: Iterable[Any]) -> Told:
        for event in events:
            event.subagent_run_id = self.run
            yield event

    def think(self, text: str) -> Told:
        if not self.reasoning:
            self.reasoning = uuid4().hex
            yield ui.ReasoningStartEvent(message_id=self.reasoning)
            yield ui.ReasoningMessageStartEvent(message_id=self.reasoning)
        yield ui.ReasoningMessageContentEvent(message_id=self.reasoning, delta=text)

    def say(self, id: str, text: str) -> Told:
        yield from self._stop_thinking()
        if not self.message:
            self.message = id
            yield ui.TextMessageStartEvent(message_id=id, role="assistant")
        self.text += text
        yield ui.TextMessageContentEvent(message_id=self.message, delta=text)

    def close(self) -> Told:
        yield from self._stop_thinking()
        if self.message:
            yield ui.TextMessageEndEvent(message_id=self.message)
        self.message = self.text = ""

    def _stop_thinking(self) -> Told:
        if self.reasoning:
            yield ui.ReasoningMessageEndEvent(message_id=self.reasoning)
            yield ui.ReasoningEndEvent(message_id=self.reasoning)
        self.reasoning = ""


@define
class Teller:
    """Tells one request's events."""

    _session: str
    _replies: int  # Of the main agent so far. A reply's id is its number, as in the log.
    _supplied: Collection[str]  # Calls whose results the client has itself.
    _states: Collection[str]  # The names of those that the client is sent.
    marred: bool = False  # Text was sent that is no part of the conversation after all.
    _answered: bool = False
    _speakers: dict[str, _Speaker] = Factory(dict)

    def tell(self, event: ours.Event) -> Told:
        session = event.source.session
        if session not in self._speakers:
            run = None if session == self._session else uuid4().hex
            self._speakers[session] = _Speaker(run)
            if run:
                above = self._speakers.get(session.rpartition("/")[0], _Speaker()).run
                yield ui.SubagentStartedEvent(
                    subagent_run_id=run, name=event.source.agent, parent_subagent_run_id=above
                )
        speaker = self._speakers[session]
        yield from speaker.own(self._told(speaker, session, event))

    def finish(self) -> Told:
        """Close all that is still open, with subagents before their parents."""
        for session, speaker in reversed(list(self._speakers.items())):
            yield from speaker.own(self._dismiss(session, None))

    def _told(self, speaker: _Speaker, session: str, event: ours.Event) -> Told:
        match event:
            case ours.StepStarted() | ours.Retrying():
                yield from self._void(speaker)
            case ours.ReasoningDelta() if event.text:
                yield from speaker.think(event.text)
            case ours.TextDelta() if event.text and event.position:  # A held answer has passed.
                yield from speaker.say(f"a{self._replies}", event.text)
                yield from speaker.close()
            case ours.TextDelta() if event.text:
                yield from speaker.say(self._message_id(speaker), event.text)
            case ours.StepFinished():
                yield from self._reply(speaker, session, event.reply.message)
            case ours.ToolProgress(call=call, text=text, done=done, total=total):
                id = call_id(self._session, session, call.id)
                content = {"toolCallId": id, "text": text, "done": done, "total": total}
                yield ui.ActivitySnapshotEvent(
                    message_id=f"progress-{id}", activity_type="tool_progress", content=content
                )
            case ours.ToolFinished():
                id = call_id(self._session, session, event.call.id)
                if id not in self._supplied and not event.call.id.startswith(INNER):
                    yield ui.ToolCallResultEvent(
                        message_id=result_id(id), tool_call_id=id, content=event.result.text
                    )
            case ours.JobStarted() | ours.JobFinished():
                status = event.status if isinstance(event, ours.JobFinished) else "running"
                job = {"id": event.id, "description": event.description, "status": status}
                yield ui.CustomEvent(name="job", value=job)
            case ours.StateChanged() if speaker.run is None and event.name in self._states:
                top = below("", event.name)
                delta: Any = [{**each, "path": top + each["path"]} for each in event.patch]
                yield ui.StateDeltaEvent(delta=delta)
            case ours.Warned():
                yield ui.CustomEvent(name="warning", value=event.message)
            case ours.RunEnded() | ours.RunPaused() if speaker.run:
                yield from self._dismiss(session, event)

    def _dismiss(self, session: str, last: ours.Event | None) -> Told:
        speaker, ended = self._speakers.pop(session), isinstance(last, ours.RunEnded)
        yield from self._void(speaker)
        if speaker.run and isinstance(last, ours.RunEnded) and last.error:
            yield ui.SubagentErrorEvent(subagent_run_id=speaker.run, message=str(last.error))
        elif speaker.run:
            waits = None if ended else ui.SubagentFinishedSuspendedOutcome()
            yield ui.SubagentFinishedEvent(subagent_run_id=speaker.run, outcome=waits)

    def _void(self, speaker: _Speaker) -> Told:
        """AG-UI cannot take text back, so a snapshot of the messages must follow."""
        self.marred = self.marred or bool(speaker.text)
        yield from speaker.close()

    def _message_id(self, speaker: _Speaker) -> str:
        is_in_log = not (speaker.run or self.marred)
        return speaker.message or (f"a{self._replies + 1}" if is_in_log else uuid4().hex)

    def _reply(self, speaker: _Speaker, session: str, message: ours.AssistantMessage) -> Told:
        if not message.text.startswith(speaker.text):
            yield from self._void(speaker)
        id = self._message_id(speaker)
        if rest := message.text.removeprefix(speaker.text):
            yield from speaker.say(id, rest)
        yield from speaker.close()
        if speaker.run is None:  # An answer that another reply follows may have been sent back.
            self.marred, self._answered = self.marred or self._answered, not message.calls
            self._replies += 1
        for call in message.calls:
            named: Any = {"tool_call_id": call_id(self._session, session, call.id)}
            yield ui.ToolCallStartEvent(tool_call_name=call.name, parent_message_id=id, **named)
            yield ui.ToolCallArgsEvent(delta=call.arguments, **named)
            yield ui.ToolCallEndEvent(**named)
