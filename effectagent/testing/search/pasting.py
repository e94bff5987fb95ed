"""A failing property test, written again as a plain test with a scripted `World`."""

import ast
import inspect
import json
import keyword
import textwrap
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

from effectagent.domain import ToolCall
from effectagent.testing.models import Line


class Test:
    """The test function that a world was given to."""

    _code: CodeType | None = None
    _name = "world"

    def find(self, world: object) -> None:
        """It is the outermost caller, apart from Hypothesis, that has the world as an argument."""
        frame = inspect.currentframe() if self._code is None else None
        while frame and not frame.f_globals.get("__name__", "").startswith("hypothesis."):
            code = frame.f_code
            for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                if frame.f_locals.get(name) is world and name != "self":
                    self._code, self._name = code, name
            frame = frame.f_back

    def scripted(
        self,
        script: Mapping[str | None, Sequence[Line]] | None,
        given: Mapping[str, Any],
        passed: Sequence[str],
    ) -> str:
        """`passed` names the arguments of `worlds` that the test's own source must supply."""
        try:
            source = textwrap.dedent(inspect.getsource(self._code))  # type: ignore[arg-type]
            test: Any = ast.parse(source).body[0]
            name, arguments = test.name, test.args
        except (OSError, TypeError, SyntaxError, AttributeError):
            source, test = "", ast.Pass()
        written = {
            each.arg: ast.unparse(each.value)
            for decorator in getattr(test, "decorator_list", ())
            for each in ast.walk(decorator)
            if isinstance(each, ast.keyword)
        }
        parts = [] if script is None else [_model(script)]
        parts += [f"{key}={_shown(value)}" for key, value in given.items() if value or value == 0]
        parts += [f"{key}={written.get(key, '...')}" for key in passed]
        world = f"{self._name} = {_listed('World(', parts, ')')}"
        rulings = sorted({type(each).__name__ for each in given["answers"]} - {"str"})
        imports = f"from effectagent import {', '.join(rulings)}\n" if rulings else ""
        imports += "from effectagent.testing import ScriptedModel, World, call\n\n\n"
        if not source:
            return imports + world
        arguments.args = [each for each in arguments.args if each.arg != self._name]
        first = min(each.lineno for each in ast.walk(test.body[0]) if hasattr(each, "lineno"))
        body = textwrap.dedent("\n".join(source.splitlines()[first - 1 :]))
        lines = textwrap.indent(f"{world}\n{body}", "    ")
        return f"{imports}def {name}_again({ast.unparse(arguments)}):\n{lines}"


def _model(script: Mapping[str | None, Sequence[Line]]) -> str:
    agents = [f"{name!r}: {_shown(list(lines))}" for name, lines in script.items() if name]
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
    return (
        f"{start}\n{textwrap.indent(''.join(f'{part},{chr(10)}' for part in parts), '    ')}{end}"
    )
