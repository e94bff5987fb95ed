"""Tools whose result comes from outside the run: from a person, a browser or another system."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from attrs import evolve, field, frozen

from effectagent.domain import External, RunError, ToolError, ToolSpec
from effectagent.features.function_tools.function import check_name, tool
from effectagent.features.function_tools.reading import hint_of
from effectagent.features.function_tools.schema import Shape
from effectagent.kernel import Do, effect, succeed
from effectagent.services import Tool, ToolContext, ToolOutput, supplied


@frozen
class ExternalTool(Tool):
    """A tool that waits for its result. `shape` is what the result must be, if that is known."""

    shape: Shape[Any] | None = field(default=None, eq=False, repr=False)

    def described(self) -> External:
        return External(self.spec, self.shape.schema if self.shape else {})

    def problem(self, value: object) -> str | None:
        """Why `value` cannot be its result."""
        return self.shape.problem(value) if self.shape else None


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
        parameters = parameters or {"type": "object", "properties": {}}
        spec = ToolSpec(check_name(source), description or "", parameters)
        return _waiting(Tool(spec, lambda *_: succeed(ToolOutput(""))))
    if parameters is not None:
        raise TypeError("a function's parameters come from its signature: give a name instead")
    return _waiting(source if isinstance(source, Tool) else tool(source, description=description))


def _waiting(made: Tool, message: str = "") -> ExternalTool:
    """`made`, with its result from outside. `message` names the argument that a person is shown."""
    returns = hint_of(made.function, "return") if made.function else Any
    shape = None if returns in (Any, object, type(None)) else Shape[Any](returns)

    @effect
    def run(text: str, context: ToolContext) -> Do[ToolOutput, ToolError | RunError]:
        if made.check and (problem := made.check(text)):
            raise ToolError(problem)
        said = json.loads(text)[message] if message else ""
        return (yield from supplied(context, said, shape.schema if shape else {}, it.problem))

    # It does nothing but ask, so running it again after a crash is safe.
    spec = evolve(made.spec, repeatable=True)
    it = ExternalTool(spec, run, made.needs, None, made.function, check=made.check, shape=shape)
    return it


@partial(_waiting, message="question")
@tool
def ask_user(
    question: str,
    options: Annotated[tuple[str, ...], "Answers to suggest. The user may give another."] = (),
) -> str:
    """Ask the user a question and wait for the answer. Use it only if you cannot go on without."""
    raise TypeError("only a person can answer ask_user")
