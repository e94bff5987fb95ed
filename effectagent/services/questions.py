"""How a running tool asks a person for a value."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from effectagent.domain import Question, Refuse, Ruling, RunError, Supply
from effectagent.domain.agents import External
from effectagent.kernel import Do, Effect, effect, service
from effectagent.services.tools import Tool, ToolContext, ToolOutput


class Questions(Protocol):
    """Puts an open call's questions to `Approval`, or else leaves them in the log.

    Laws:

    - An answer is stored before it is given.
    """

    def put(self, draft: Question, consulting: bool = True) -> Effect[Ruling, RunError]:
        """Give what `Approval` says, if `consulting`. Else store the question, and pause."""

    def ask(
        self, context: ToolContext, message: str, schema: Mapping[str, Any], number: int = 0
    ) -> Effect[Supply | Refuse, RunError]:
        """Get a value that fits `schema`, or pause the run until someone gives one.

        After a pause the call runs again from its start, and gets the answers that it has had. So
        ask before you do anything that must not be done twice. `number` counts the questions that
        this call has asked so far.
        """


@effect
def supplied(
    context: ToolContext,
    message: str,
    schema: Mapping[str, Any],
    problem_with: Callable[[object], str | None] = lambda _: None,
) -> Do[ToolOutput, RunError]:
    """The result of an external tool: whatever is supplied for it."""
    given = yield from service(Questions).ask(context, message, schema)
    if isinstance(given, Refuse):
        reason = given.reason.strip() and f" The reason: {given.reason.strip()}"
        return ToolOutput(f"No result: the request was refused.{reason}", is_error=True)
    if problem := problem_with(value := given.value):
        return ToolOutput(f"The result that was supplied is invalid: {problem}", is_error=True)
    return ToolOutput(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def waiting_tool(given: External) -> Tool:
    """The tool that a stored description stands for."""
    return Tool(given.spec, lambda _, context: supplied(context, "", given.result))
