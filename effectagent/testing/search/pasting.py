"""A failing property test, written again as a plain test with a scripted `World`."""

import ast
import inspect
import json
import keyword
import textwrap
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any, TypeAlias

from effectagent.domain import ToolCall

Test: TypeAlias = tuple[CodeType, str] | None  # A test's code, and its name for the world.


def find_test(world: object) -> Test:
    """It is the outermost caller, apart from Hypothesis, that has the world as an argument."""
    frame, found = inspect.currentframe(), None
    while frame and not frame.f_globals.get("__name__", "").startswith("hypothesis."):
        code = frame.f_code
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            if frame.f_locals.get(name) is world and name != "self":
                found = code, name
        frame = frame.f_back
    return found


def scripted(
    test: Test, script: Mapping[Any, Any], drawn: Mapping[str, Any], passed: Mapping[str, Any]
) -> str:
    """What was `passed` to `worlds` is written as the test's own source has it."""
    code, name = test or (None, "world")
    try:
        source = textwrap.dedent(inspect.getsource(code))  # type: ignore[arg-type]
        function: Any = ast.parse(source).body[0]
        nodes = [node for each in function.decorator_list for node in ast.walk(each)]
    except (OSError, TypeError, SyntaxError, AttributeError):
        source, nodes = "", []
    written = {each.arg: ast.unparse(each.value) for each in nodes if isinstance(each, ast.keyword)}
    parts = [] if passed["model"] else [_model(script)]
    parts += [f"{key}={_shown(value)}" for key, value in drawn.items() if value or value == 0]
    parts += [f"{key}={written.get(key, '...')}" for key, value in passed.items() if value]
    world = f"{name} = {_listed('World(', parts, ')')}"
    rulings = sorted({type(each).__name__ for each in drawn["answers"]} - {"str"})
    imports = f"from effectagent import {', '.join(rulings)}\n" if rulings else ""
    imports += "from effectagent.testing import ScriptedModel, World, call\n\n\n"
    if not source:
        return imports + world
    function.args.args = [each for each in function.args.args if each.arg != name]
    first = min(each.lineno for each in ast.walk(function.body[0]) if hasattr(each, "lineno"))
    body = textwrap.dedent("\n".join(source.splitlines()[first - 1 :]))
    lines = textwrap.indent(f"{world}\n{body}", "    ")
    return f"{imports}def {function.name}_again({ast.unparse(function.args)}):\n{lines}"


def _model(script: Mapping[str | None, Sequence[object]]) -> str:
    agents = [f"{name!r}: {_shown(lines)}" for name, lines in script.items() if name]
    parts = [*map(_shown, script.get(None, ())), *[_listed("agents={", agents, "}")] * bool(agents)]
    return _listed("ScriptedModel(", parts, ")")


def _shown(value: Any) -> str:
    if isinstance(value, ToolCall):
        arguments = json.loads(value.arguments)
        named = [f"{key}={each!r}" for key, each in arguments.items()]
        if not all(key.isidentifier() and not keyword.iskeyword(key) for key in arguments):
            named = [f"**{arguments!r}"]
        return f"call({', '.join([repr(value.name), *named])})"
    return _listed("[", list(map(_shown, value)), "]") if isinstance(value, list) else repr(value)


def _listed(start: str, parts: Sequence[str], end: str) -> str:
    if len(line := f"{start}{', '.join(parts)}{end}") <= 80 and "\n" not in line:
        return line
    return "\n".join([start, *(textwrap.indent(f"{part},", "    ") for part in parts), end])
