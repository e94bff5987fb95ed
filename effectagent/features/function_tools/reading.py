"""What a function of any kind says of itself: its name, docstring, signature and hints."""

import functools
import inspect
import re
import sys
import traceback
import typing
from collections.abc import Callable, Generator, Iterator
from types import SimpleNamespace
from typing import Any, get_args, get_origin

from effectagent.kernel import Do, Effect
from effectagent.services import Tool, ToolContext

_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_SECTION = re.compile(r"^([ \t]|[:@]\w|---)", re.MULTILINE).search


def layers_of(function: Any) -> Iterator[Any]:
    """It, and then each function that it wraps as a partial or as a decorator."""
    while function is not None:
        yield function
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)


def fixed_in(function: Any) -> dict[str, Any]:
    """The keywords of its partials, which are not the model's to change."""
    partials = [each for each in layers_of(function) if isinstance(each, functools.partial)]
    return {key: value for each in partials[::-1] for key, value in each.keywords.items()}


def positional_in(function: Any) -> list[str]:
    """The parameters that cannot be passed by name, as to `singledispatch` or a bare `*args`."""
    layers, parameters = list(layers_of(function)), signature_of(function).parameters.values()
    flags = [each.__code__.co_flags & _STARS for each in layers if hasattr(each, "__code__")]
    every = inspect.CO_VARARGS in flags or any(hasattr(each, "dispatch") for each in layers)
    last = inspect.Parameter.POSITIONAL_OR_KEYWORD if every else inspect.Parameter.POSITIONAL_ONLY
    return [each.name for each in parameters if each.kind <= last]


def target_of(function: Any) -> Any:
    """The function that does the work, inside a partial or a callable object."""
    while isinstance(function, functools.partial | Tool) and getattr(function, "function", True):
        function = function.function if isinstance(function, Tool) else function.func
    return function if inspect.isroutine(function) else function.__call__


def name_of(function: Any) -> str:
    layers = list(layers_of(function))
    names = (each.__name__ for each in layers if hasattr(each, "__name__"))
    return next(names, type(layers[-1]).__name__)


def is_method(function: Any) -> bool:
    """Whether it is written in a class, and still waits for its `self` or `cls`."""
    if not inspect.isfunction(function):
        return isinstance(function, classmethod)
    scope = function.__qualname__.rpartition(".")[0]
    first = next(iter(signature_of(function).parameters), "")
    return first in ("self", "cls") and bool(scope) and not scope.endswith("<locals>")


def docstring_of(function: Any) -> tuple[str, dict[str, str]]:
    """What it does, and the notes on its parameters."""
    target = target_of(function)
    own = getattr(function, "__dict__", {}).get("__doc__")  # As a factory sets it on a partial.
    if target.__name__ == "__call__" and not target.__doc__:
        own = own or target.__self__.__doc__
    text = inspect.cleandoc(own or "") or inspect.getdoc(target) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {param.arg_name: param.description or "" for param in parsed.params}
    summary = (parsed.description or "").strip()
    # The parser drops prose that follows a section.
    later = [part for part in text.split("\n\n") if part not in summary and not _SECTION(part)]
    return "\n\n".join([summary, *later]).strip(), notes


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # Otherwise a name under `TYPE_CHECKING` raises.
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def hint_of(function: Callable[..., Any], name: str) -> Any:
    """The hint of one parameter, or of "return".

    No model sees the result's type or the context's, so those may be imported under
    `TYPE_CHECKING`. Any other such hint raises `NameError`.
    """
    whole, target = signature_of(function), inspect.unwrap(target_of([*layers_of(function)][-1]))
    hint = whole.return_annotation if name == "return" else whole.parameters[name].annotation
    holder = SimpleNamespace(__annotations__={name: Any if hint is whole.empty else hint})
    module, local = getattr(target, "__globals__", {}), dict[str, Any]()
    if "<locals>" in getattr(target, "__qualname__", ""):  # It may name a class of that function.
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if target.__qualname__.startswith(f"{frame.f_code.co_qualname}."):
                local = {**frame.f_locals, **local}
    try:
        return typing.get_type_hints(holder, module, local, include_extras=True)[name]
    except (NameError, TypeError):
        if name != "return" and not re.search(r"\bToolContext\b", str(hint)):
            raise
        return Any if name == "return" else ToolContext


def result_hint(function: Callable[..., Any]) -> Any:
    """The type of what a function of any kind gives in the end."""
    origin, parts = get_origin(hint := hint_of(function, "return")), get_args(hint)
    return parts[-1] if origin is Generator else parts[0] if origin in (Do, Effect) else hint
