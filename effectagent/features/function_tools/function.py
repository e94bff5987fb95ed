"""Tools from typed Python functions: plain, `async def`, or effect programs."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CoroutineType, GeneratorType
from typing import Annotated, Any, Concatenate, Generic, get_args, get_origin, overload

import msgspec
from attrs import field, frozen
from msgspec.structs import asdict
from returns.result import Failure, Success

from effectagent.domain import Image, ToolError, ToolSpec
from effectagent.features.function_tools import reading
from effectagent.features.function_tools.schema import Shape, is_field, note_in
from effectagent.features.function_tools.values import for_model, to_json
from effectagent.kernel import Do, Effect, blocking, effect, finish, is_effect_function
from effectagent.services import Tool, ToolContext, ToolOutput

_KEPT = ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_NO_PARTS = "it cannot yield parts, so return the whole result"
P = typing.ParamSpec("P")
Q = typing.ParamSpec("Q")
R = typing.TypeVar("R")


@frozen(slots=False)
class FunctionTool(Tool, Generic[P, R]):
    """A tool that still is its function: it has the same signature, name and docstring."""

    _deps: Any = field(default=None, eq=False, repr=False)  # The class in its `ToolContext[...]`.
    _options: dict[str, Any] = field(factory=dict, eq=False, repr=False)  # As `tool` got them.

    def __attrs_post_init__(self) -> None:
        vars(self).update(__wrapped__=self.function)
        for key in _KEPT:
            with suppress(AttributeError, NameError):
                vars(self)[key] = getattr(self.function, key)

    if typing.TYPE_CHECKING:  # As `Tool` and `_Method` do them.

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

        def __get__(
            self: FunctionTool[Concatenate[Any, Q], R], instance: object, owner: object = None
        ) -> FunctionTool[Q, R]: ...


@frozen(eq=False)
class _Method:
    """`@tool` on a method. Each object's method is a tool of its own."""

    function: Any
    options: dict[str, Any]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = self.function.__get__(instance, owner)
        return self if method is self.function else _make(method, **self.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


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
    family: str = "",
    named_only: bool = False,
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
        family: Another name that permission rules know it by, such as "edit".
        named_only: No wildcard in a permission rule covers it.
        timeout: The seconds after which the model gets an error result.
        needs: A function that gives the `Access` values of a call, for the permission rules to
            judge. It is passed those of the call's arguments that it names.
    """
    if function is None:
        return functools.partial(tool, **options)
    if hasattr(type(function), "_as_tool"):  # A workflow.
        return function._as_tool(**options)  # type: ignore[attr-defined]
    if isinstance(function, _Method):
        raise TypeError(f"{function.function.__qualname__} is a method: take it from an object")
    if not reading.is_method(function):
        return _make(function, **_inherited(function) | options)
    inner = getattr(function, "__func__", function)
    inner.__doc__ = inner.__doc__ or ""  # Or `inspect` would take that of `_Method`.
    return _Method(function, options)


def _inherited(function: Any) -> dict[str, Any]:
    """What wraps a tool keeps its options, above all its `needs`. It may have a name of its own."""
    for inner in reading.layers_of(function):
        if isinstance(inner, FunctionTool):
            is_renamed = reading.name_of(function) != reading.name_of(inner)
            return inner._options | ({"name": None} if is_renamed else {})
    return {}


def _make(function: Callable[..., Any], **options: Any) -> Tool:
    traits = dict(options)
    name = check_name(traits.pop("name", None) or reading.name_of(function))
    told, timeout, needs = (traits.pop(key, None) for key in ("description", "timeout", "needs"))
    summary, notes = reading.docstring_of(function)
    try:
        shape, context_key, deps = _parameters(function, notes)
    except (NameError, TypeError) as error:
        advice = ": a parameter's type must be imported when the program runs"
        raise TypeError(f"tool {name}: {error}{advice * isinstance(error, NameError)}") from None
    blocks, read = may_block(function), functools.partial(_arguments, name, shape)
    positional = reading.positional_in(function)

    @effect
    def run(text: str, context: ToolContext) -> Do[ToolOutput, Any]:
        arguments = read(text) | {context_key: context} if context_key else read(text)
        first = [arguments.pop(key) for key in positional] if positional else ()
        return _output((yield from called(function, first, arguments, blocks)))

    @effect
    def accesses(text: str, context: ToolContext) -> Effect[Any, Any]:
        given = reading.fixed_in(function) | read(text) | {context_key or "context": context}
        wanted = reading.signature_of(needs).parameters
        every = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        return finish(needs(**{k: v for k, v in given.items() if every or k in wanted}))

    def problem(text: str) -> str | None:
        try:
            read(text)
        except ToolError as error:
            return error.message
        return None

    spec = ToolSpec(name, told or summary, shape.schema, guarded=bool(needs), **traits)
    return FunctionTool(spec, run, needs and accesses, timeout, function, problem, deps, options)


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a tool: pass name=, of letters, digits, _ and -")
    return name


def _parameters(function: Any, notes: dict[str, str]) -> tuple[Shape[Any], str, Any]:
    """What a model passes, the parameter that takes the context, and the class of its `deps`."""
    target, context_key, deps, fields = reading.target_of(function), "", None, []
    streams = get_origin(reading.hint_of(function, "return")) in (Iterator, Iterable)
    if inspect.isasyncgenfunction(target) or (streams and inspect.isgeneratorfunction(target)):
        raise TypeError(_NO_PARTS)
    for key, parameter in reading.signature_of(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"a model cannot pass {parameter}; name each argument")
        if key in reading.fixed_in(function):
            continue
        if wanted := context_in(hint := reading.hint_of(function, key)):
            context_key, deps = key, next(iter(get_args(wanted)), None)
        else:
            fields.append(_field(key, hint, parameter.default, notes.get(key, "")))
    struct = msgspec.defstruct("_", fields, kw_only=True, forbid_unknown_fields=True)
    return Shape(struct), context_key, deps


def _arguments(name: str, shape: Shape[Any], text: str) -> dict[str, Any]:
    try:
        return asdict(shape.decode(text, by_model=True))
    except ValueError as error:
        problem, takes = str(error), shape.schema["properties"]
    if "null" in text:  # Many models write it for "not given".
        nullable = {key for key in takes if {"type": "null"} in takes[key].get("anyOf", ())}
        with suppress(ValueError, RecursionError, msgspec.MsgspecError):
            given = msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items()
            kept = {key: raw for key, raw in given if bytes(raw) != b"null" or key in nullable}
            return asdict(shape.decode(to_json(kept), by_model=True))
    names = ", ".join(takes) or "no arguments"
    raise ToolError(f"Invalid arguments: {problem}. {name} takes: {names}.")


def _field(name: str, hint: Any, default: Any, note: str) -> Any:
    """What `msgspec.defstruct` takes. A note in the hint beats `note`."""
    if is_field(default):
        hint, default = Annotated[hint, default], inspect.Parameter.empty
    if note := note_in(hint) or note:
        hint = Annotated[hint, msgspec.Meta(description=note)]
    if default is inspect.Parameter.empty:
        return name, hint
    try:
        hash(default), msgspec.to_builtins(default)
    except TypeError:  # It may change, or has no JSON form, so the schema leaves it out.
        make = default.copy if isinstance(default, list | dict | set) else lambda: default
        return name, hint, msgspec.field(default_factory=make)
    return name, hint, default


def may_block(function: Callable[..., Any]) -> bool:
    inline = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, is_effect_function)
    return not any(test(reading.target_of(function)) for test in inline)


def called(function: Callable[..., Any], args: Any, kwargs: Any, blocks: bool) -> Do[Any, Any]:
    """Call a function of any kind. One that `blocks` gets a thread."""
    if not blocks:
        value = function(*args, **kwargs)
    else:
        try:
            value = yield from blocking(functools.partial(function, *args, **kwargs))
        except SystemExit as exit:  # As in any thread, it ends that thread and no more.
            raise ToolError(f"SystemExit: {exit}") from None
    if isinstance(value, GeneratorType):
        return value if value.__name__ == "<genexpr>" else (yield from _program(value))
    return (yield finish(value)) if isinstance(value, (CoroutineType, Effect)) else value


def _program(running: GeneratorType[Any, Any, Any]) -> Do[Any, Any]:
    """Only what a generator yields tells whether it is a program."""
    resume: Callable[[Any], Any] = running.send
    value = None
    while True:
        try:
            step = resume(value)
        except StopIteration as stop:
            return stop.value
        if not isinstance(step, Effect):
            running.close()
            raise TypeError(f"{running.__name__}: {_NO_PARTS}")
        try:
            resume, value = running.send, (yield step)
        except BaseException as error:
            resume, value = running.throw, error


def context_in(hint: Any) -> Any:
    """The `ToolContext[...]` that the hint is, also where it is optional or annotated."""
    within = (hint, *get_args(hint))
    return next((each for each in within if ToolContext in (each, get_origin(each))), None)


def _output(value: object) -> ToolOutput:
    if isinstance(value, str) or value is None:
        return ToolOutput(value or "", is_text=value is not None)
    if isinstance(value, ToolOutput):
        return value
    if isinstance(value, Success):
        return _output(value.unwrap())
    if isinstance(value, Failure):
        return ToolOutput(str(value.failure()), is_error=True)
    if isinstance(value, Image):
        return ToolOutput("", (value,))
    return ToolOutput(*for_model(value))
