"""Tools whose result comes from outside the run: from a person, a browser or another system."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from attrs import evolve, field, frozen
from returns.result import Failure

from effectagent.domain import RunError, ToolError, ToolSpec
from effectagent.domain.agents import External
from effectagent.features.function_tools.function import check_name, tool
from effectagent.features.function_tools.signatures import hint_of
from effectagent.kernel import Do, effect, fail
from effectagent.services import Tool, ToolContext, ToolOutput
from effectagent.services.questions import supplied

_NO_PARAMETERS = {"type": "object", "properties": {}}


@frozen
class ExternalTool(Tool):
    """A tool that waits for its result. `shape` is what the result must be, if that is known."""

    shape: Any = field(default=None, eq=False, repr=False)

    def described(self) -> External:
        return External(self.spec, self.shape.schema if self.shape else {})

    def problem(self, value: object) -> str | None:
        """Why `value` cannot be its result."""
        return _problem(self.shape, value)


def external(
    source: Callable[..., Any] | str,
    /,
    *,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Tool:
    """Make a tool that pauses the run until someone gives its result with `Supply`.

    Use it for work that happens elsewhere, such as in the user's browser.

    ```python
    from effectagent import Agent, external


    def locate() -> str: ...


    agent = Agent(tools=[external(locate, description="Find the user's city.")])
    ```

    Args:
        source: A function, or just the tool's name. The function is never called. Its signature and
            docstring describe the tool, and the result must fit its return type.
        description: What the model is told, in place of the docstring.
        parameters: The JSON Schema of the arguments, for a tool that has only a name.
    """
    if isinstance(source, str):
        if not isinstance(parameters, Mapping | None):
            raise ValueError(f"the parameters of {source} are no JSON Schema: {parameters!r:.60}")
        spec = ToolSpec(check_name(source), description or "", parameters or _NO_PARAMETERS)
        return _waiting(Tool(spec, _run), None)
    if parameters is not None:
        raise TypeError("a function's parameters come from its signature: give a name instead")
    made = source if isinstance(source, Tool) else tool(source, description=description)
    return _waiting(made, _result_shape(made))


def asking(argument: str) -> Callable[[Tool], Tool]:
    """`external`, with the text of one argument as the question's message."""
    return lambda made: _waiting(made, _result_shape(made), argument)


def _result_shape(made: Tool) -> Any:
    from effectagent.features.function_tools.schema import Shape

    returns = hint_of(made.function, "return") if made.function else Any
    return None if returns in (Any, object, type(None)) else Shape(returns)


def _waiting(made: Tool, shape: Any, message: str = "") -> ExternalTool:
    # It does nothing but ask, so running it again after a crash is safe.
    spec = evolve(made.spec, repeatable=True)
    run = partial(_run, check=made.check, shape=shape, message=message)
    return ExternalTool(spec, run, made.needs, None, made.function, check=made.check, shape=shape)


@effect
def _run(
    text: str, context: ToolContext, check: Any = None, shape: Any = None, message: str = ""
) -> Do[ToolOutput, ToolError | RunError]:
    if check and (problem := check(text)):
        return (yield from fail(ToolError(problem)))
    said = json.loads(text)[message] if message else ""
    return (
        yield from supplied(context, said, shape.schema if shape else {}, partial(_problem, shape))
    )


def _problem(shape: Any, value: object) -> str | None:
    parsed = shape and shape.parse(json.dumps(value))
    return parsed.failure() if isinstance(parsed, Failure) else None
