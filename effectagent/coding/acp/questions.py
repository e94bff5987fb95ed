"""The `Approval` service of a session whose questions go to the editor."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from secrets import token_hex
from typing import Any

from acp import RequestError, schema
from attrs import frozen

from effectagent.coding.acp.updates import Updates
from effectagent.coding.cli.output import plain
from effectagent.domain import Decision, Question, Refuse, Ruling, Source, Supply
from effectagent.kernel import effect

_OPTIONS: dict[Decision, tuple[str, schema.PermissionOptionKind]] = {
    "once": ("Allow", "allow_once"),
    "always": ("Allow for this session", "allow_always"),
    "no": ("Refuse", "reject_once"),
}
_NO_FORMS = "The user's editor cannot show this question. Ask it in your reply instead."


@frozen
class EditorApproval:
    updates: Updates
    has_forms: bool
    cancel: Callable[[], None]  # Ends the turn.

    @effect
    async def ask(self, question: Question) -> Ruling:
        if question.schema is not None:
            return await self._value(question, question.schema)
        source = Source(question.session, agent=question.agent)
        shown = await self.updates.shown(source, question.call)
        call = schema.ToolCallUpdate(
            tool_call_id=shown.id,
            # All that is being approved, since a cut could hide the part that matters.
            title=plain(shown.whose(str(question))),
            kind=shown.kind,
            raw_input=shown.arguments,
            **await self.updates.preview(shown),
        )
        return await self._decision(call, _OPTIONS)

    async def confirm(self, text: str) -> bool:
        """A question of one of our own commands."""
        call = schema.ToolCallUpdate(tool_call_id=f"confirm-{token_hex(3)}", title=plain(text))
        return await self._decision(call, ("once", "no")) == "once"

    async def _decision(self, call: schema.ToolCallUpdate, among: Container[Decision]) -> Decision:
        options = [
            schema.PermissionOption(option_id=decision, name=name, kind=kind)
            for decision, (name, kind) in _OPTIONS.items()
            if decision in among
        ]
        try:
            reply = await self.updates.client.request_permission(
                session_id=self.updates.session, tool_call=call, options=options
            )
        except (RequestError, ValueError) as error:  # ValueError is for a reply that is malformed.
            await self.updates.remark(f"The editor could not ask, so the call is refused: {error}")
            return "no"
        if isinstance(reply.outcome, schema.AllowedOutcome):
            return next((each for each in _OPTIONS if each == reply.outcome.option_id), "no")
        self.cancel()  # The protocol gives this outcome only when the turn is being cancelled.
        return "no"

    async def _value(self, question: Question, wanted: Mapping[str, Any]) -> Ruling:
        """A tool wants to know something, as an MCP server may."""
        if self.has_forms and wanted.get("type") == "object":
            try:
                form = schema.ElicitationFormSessionMode.model_validate(
                    {"sessionId": self.updates.session, "requestedSchema": wanted}
                )
                reply = await self.updates.client.create_elicitation(plain(str(question)), form)
            except (RequestError, ValueError):
                pass
            else:
                accepted = isinstance(reply, schema.AcceptElicitationResponse)
                return Supply(getattr(reply, "content", None) or {}) if accepted else Refuse()
        await self.updates.remark(f"The editor cannot show a tool's question: {question}")
        return Refuse(_NO_FORMS)
