"""Tools from typed Python functions: plain, `async def`, or effect programs."""

from __future__ import annotations

import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CoroutineType, GeneratorType
from typing import Any, Generic, ParamSpec, TypeVar, get_args, get_origin, get_type_hints, overload

from attrs import field, frozen
from returns.result import Failure, Result, Success

from effectagent.domain import Access, Image, ToolError, ToolSpec
from effectagent.kernel import Do, Effect, blocking, effect, fail
from effectagent.kernel.effects import Program, finish, is_effect_function
from effectagent.kernel.threads import calling_back
from effectagent.services import Tool, ToolContext, ToolOutput

_UNFINISHED = (CoroutineType, GeneratorType, Effect)
_KEPT = ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_SECTION = re.compile(r"^([ \t]|[:@]\w|---)", re.MULTILINE).search
P = ParamSpec("P")
R = TypeVar("R")


@frozen(slots=False)
class FunctionTool(Tool, Generic[P, R]):
    """A tool that still is its function: it has the same signature, name and docstring."""

    _deps: Any = field(default=None, eq=False, repr=False)  # The class in its `ToolContext[...]`.

    def __attrs_post_init__(self) -> None:
        target = self.function
        kept = {key: getattr(target, key) for key in _KEPT if hasattr(target, key)}
        vars(self).update(kept, __wrapped__=target)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = super().__call__(*args, **kwargs)
        return result


@overload
def tool(function: Callable[P, R], /, **options: Any) -> FunctionTool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    concurrent: bool = True,
    repeatable: bool = False,
    polling: bool = False,
    read_only: bool = False,
    local: bool = False,
    deferrable: bool = False,
    timeout: float | None = None,
    needs: Callable[..., Any] | None = None,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool from a function. Its type hints and docstring tell the model how to call it.

    An `Agent` takes plain functions too, so you need this only to set an option.

    ```python
    from effectagent import tool


    @tool(read_only=True, timeout=10)
    def weather(city: str) -> str:
        return f"Sunny in {city}."
    ```

    The function may be plain, `async` or a program. It raises `ToolError` to tell the model what
    went wrong. A parameter that is annotated with `ToolContext` gets the run's context.

    Args:
        name: The tool's name, in place of the function's.
        description: What the model is told, in place of the docstring.
        concurrent: It may run beside other calls.
        repeatable: It may run again when a crash left its outcome unknown.
        polling: Calling it over and over with the same result is expected.
        read_only: It changes nothing outside the session.
        deferrable: When there are too many tools, hold it back until `find_tools` finds it.
        local: It works on the workspace's files, so the model is told which folder that is.
        timeout: The seconds after which the model gets an error result.
        needs: A function that gives the `Access` values of a call, for the permission rules to
            judge. It is passed those of the call's arguments that it names.
    """
    return functools.partial(_make, **options) if function is None else _make(function, **options)


def _make(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    concurrent: bool = True,
    repeatable: bool = False,
    polling: bool = False,
    read_only: bool = False,
    local: bool = False,
    deferrable: bool = False,
    timeout: float | None = None,
    needs: Callable[..., Any] | None = None,
) -> Tool:
    target = target_of(function)
    name = name or getattr(target, "__qualname__", "").removesuffix(".__call__").rpartition(".")[2]
    check_name(name)
    summary, notes = _read_docstring(inspect.getdoc(target) or "")
    bound = _Function.of(name, function, notes)
    spec = ToolSpec(
        name,
        description or summary,
        bound.shape.schema,
        concurrent,
        repeatable,
        polling,
        bool(needs),
        read_only,
        local=local,
        deferrable=deferrable,
    )
    check = None if needs is None else functools.partial(bound.needs, needs)
    return FunctionTool(spec, bound.run, check, timeout, function, bound.problem, bound.deps)


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a tool: pass name=, of letters, digits, _ and -")
    return name


def target_of(function: Any) -> Any:
    """The function that holds the hints and the docstring."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else function.__call__


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {param.arg_name: param.description or "" for param in parsed.params}
    summary = (parsed.description or "").strip()
    # The parser drops prose that follows a section.
    later = [part for part in text.split("\n\n") if part not in summary and not _SECTION(part)]
    return "\n\n".join([summary, *later]).strip(), notes


@frozen
class _Function:
    name: str
    function: Callable[..., Any]
    shape: Any
    unpack: Callable[[Any], dict[str, Any]]
    context: str | None  # The parameter that takes the ToolContext.
    blocks: bool
    deps: Any

    @classmethod
    def of(cls, name: str, function: Callable[..., Any], notes: dict[str, str]) -> _Function:
        import msgspec

        from effectagent.features.function_tools.hints import field_of
        from effectagent.features.function_tools.schema import Shape

        target = target_of(function)
        hints = get_type_hints(target, include_extras=True)
        streams = get_origin(hints.get("return")) in (Iterator, Iterable)
        if inspect.isasyncgenfunction(target) or (streams and inspect.isgeneratorfunction(target)):
            raise TypeError(
                f"tool {name}: return the whole result, since a tool cannot yield parts"
            )
        given = []
        context = deps = None
        for key, parameter in inspect.signature(function).parameters.items():
            hint = hints.get(key, Any)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"tool {name}: a model cannot pass {parameter}; name each argument")
            if ToolContext in (hint, get_origin(hint)):
                context, deps = key, next(iter(get_args(hint)), None)
            elif key not in getattr(function, "keywords", ()):  # A partial's are not the model's.
                given.append((key, hint, parameter.default, notes.get(key, "")))
        try:
            fields: Any = [field_of(*each) for each in given]
            struct = msgspec.defstruct("_", fields, kw_only=True, forbid_unknown_fields=True)
            shape: Any = Shape(struct)
        except TypeError as error:
            raise TypeError(f"tool {name}: a parameter has no JSON form: {error}") from None
        inline = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, is_effect_function)
        blocks = not any(test(target) for test in inline)
        return cls(name, function, shape, msgspec.structs.asdict, context, blocks, deps)

    def problem(self, text: str) -> str | None:
        arguments = self._arguments(text)
        return arguments.message if isinstance(arguments, ToolError) else None

    def _arguments(self, text: str) -> dict[str, Any] | ToolError:
        try:
            return self.unpack(self.shape.decode(text))
        except ValueError as error:
            parsed: Result[Any, str] = Failure(str(error))
        if "null" in text:  # Many models write it for "not given".
            takes = self.shape.schema["properties"]
            nullable = {key for key in takes if {"type": "null"} in takes[key].get("anyOf", ())}
            given = {k: v for k, v in json.loads(text).items() if v is not None or k in nullable}
            parsed = self.shape.parse(json.dumps(given)).lash(lambda _: parsed)
        if isinstance(parsed, Failure):
            names = ", ".join(self.shape.schema["properties"]) or "no arguments"
            return ToolError(f"Invalid arguments: {parsed.failure()}. {self.name} takes: {names}.")
        return self.unpack(parsed.unwrap())

    @effect
    def needs(
        self, check: Callable[..., Any], text: str, context: ToolContext
    ) -> Effect[Sequence[Access], Any]:
        arguments = self._arguments(text)
        if isinstance(arguments, ToolError):
            return fail(arguments)
        arguments[self.context or "context"] = context
        wanted = inspect.signature(check).parameters
        every = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        return Program(check, (), {k: v for k, v in arguments.items() if every or k in wanted})

    @effect
    def run(self, text: str, context: ToolContext) -> Do[ToolOutput, Any]:
        arguments = self._arguments(text)
        if isinstance(arguments, ToolError):
            return (yield from fail(arguments))
        if self.context:
            arguments[self.context] = context
        if not self.blocks:
            value: object = yield from Program(self.function, (), arguments)
        else:
            try:
                call = functools.partial(self.function, **arguments)
                value = yield from (calling_back(call) if self.context else blocking(call))
            except SystemExit as exit:  # As in any thread, it ends that thread and no more.
                return (yield from fail(ToolError(f"SystemExit: {exit}")))
            if isinstance(value, _UNFINISHED) and getattr(value, "__name__", "") != "<genexpr>":
                value = yield from finish(value)
        return ToolOutput(value) if isinstance(value, str) else _output(value)


def _output(value: object) -> ToolOutput:
    if isinstance(value, str):
        return ToolOutput(value)
    if isinstance(value, ToolOutput):
        return value
    if isinstance(value, Success):
        return _output(value.unwrap())
    if isinstance(value, Failure):
        return ToolOutput(str(value.failure()), is_error=True)
    if isinstance(value, Image):
        return ToolOutput("", (value,))
    if isinstance(value, Iterator):
        return ToolOutput("The tool returned an iterator, where a list is needed.", is_error=True)
    from effectagent.features.function_tools.schema import to_json

    return ToolOutput("" if value is None else to_json(value))
