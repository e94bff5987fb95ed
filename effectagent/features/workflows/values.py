"""Arguments, results and errors as text for the log, and back again."""

import copy
import functools
import json
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any, get_args, get_origin

import attrs
import msgspec

from effectagent.domain import RunError, Supply
from effectagent.features.function_tools.function import hint_of
from effectagent.features.function_tools.schema import Shape, rebuilt
from effectagent.kernel import Do, Effect, mistake

_SHOWN = 2000  # Characters of a step's arguments. A digest stands for the rest.
_PLAIN = (str, int, float, bool, type(None))


@attrs.frozen(auto_exc=False)
class StepFailed(RunError):
    """A step of a workflow raised an exception, or its question was refused.

    Attributes:
        step: The step's name.
    """

    step: str = ""


@attrs.frozen(auto_exc=False)
class WorkflowChanged(RunError):
    """A workflow's code, or its arguments, no longer fit its log. Nothing has run.

    Attributes:
        step: The name of the stored step that does not fit.
    """

    step: str = ""


class Kind:
    """A declared type, whose values go through the log as JSON."""

    def __init__(self, hint: Any) -> None:
        self.shape, self._bare = Shape[Any](hint), hint is Any
        if '"writeOnly": true' in (schema := json.dumps(self.shape.schema, sort_keys=True)):
            advice = "read it inside the step that needs it"
            raise mistake(TypeError(f"a log cannot keep the secret in {hint!r:.80}: {advice}"))
        KINDS[schema] = self

    def dump(self, value: Any, name: str) -> str:
        """Fail now for a value that a later run would not get back."""
        try:
            text = msgspec.json.encode(self.shape.to_data(value)).decode()
            back = self.shape.decode(text)
        except (TypeError, ValueError) as error:
            raise mistake(TypeError(f"{name} does not fit its declared type: {error}")) from None
        if self._bare and back != value:
            raise mistake(TypeError(f"declare the type of {name}, so that it comes back the same"))
        return text

    def problem(self, answer: Supply) -> str | None:
        return self.shape.parse(json.dumps(answer.value)).swap().value_or(None)

    def load(self, text: str, name: str) -> Any:
        try:
            return self.shape.decode(text)
        except ValueError as error:
            problem = f"what is stored for {name} no longer fits its declared type: {error}"
            raise mistake(WorkflowChanged(problem, name)) from None


KINDS: dict[str, Kind] = {}
"""Those that this process has met, by their schemas, to check an answer when it is given."""

kind_of: Callable[[Any], Kind] = functools.lru_cache(maxsize=1024)(Kind)
for _hint in _PLAIN:
    kind_of(_hint)


def result_hint(function: Callable[..., Any]) -> Any:
    """The type of what a function of any kind gives in the end."""
    origin, parts = get_origin(hint := hint_of(function, "return")), get_args(hint)
    return parts[-1] if origin is Generator else parts[0] if origin in (Do, Effect) else hint


def described(arguments: Any) -> str:
    """Arguments as JSON, to show them and to tell whether a later run has the same ones."""
    encode = functools.partial(msgspec.json.encode, enc_hook=_opaque, order="deterministic")
    try:
        text = encode(arguments)
    except TypeError:  # It sorts only keys that are text, and only sets of one kind.
        text = encode(rebuilt(arguments, _sortable))
    if len(text) <= _SHOWN:
        return text.decode()
    digest = blake2b(text, digest_size=16).hexdigest()
    return json.dumps({"start": text[:_SHOWN].decode(errors="ignore"), "digest": digest})


def copied(value: Any) -> Any:
    """A copy of data, for a step: a later run would not see what it changed. A client is shared."""
    if type(value) not in _PLAIN:
        with suppress(TypeError, AttributeError):
            msgspec.json.encode(value, enc_hook=lambda model: model.model_dump())
            return copy.deepcopy(value)
    return value


def _sortable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {described(key): part for key, part in value.items()}
    return sorted(map(described, value)) if isinstance(value, set | frozenset) else value


def _opaque(value: Any) -> Any:
    """An object with no JSON form, such as a client, is new in each process."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    is_plain = isinstance(value, str | int | float) or hasattr(value, "__fspath__")
    return str(value) if is_plain else f"<{type(value).__name__}>"


def dump_error(error: Exception) -> str:
    """Its classes by name, and those of its attributes that JSON can hold."""
    kind: Any = type(error)
    names = [*vars(error), *(attrs.fields_dict(kind) if attrs.has(kind) else ())]
    names += ["filename"] if getattr(error, "filename", None) else []  # Not among `args`.
    fields = {name: value if _is_data(value := getattr(error, name)) else None for name in names}
    fields["args"] = [each if _is_data(each) else repr(each) for each in error.args]
    return json.dumps([[_name(each) for each in kind.__mro__], fields, str(error)])


def load_error(text: str) -> Exception:
    """The error, of the nearest class that this process has and can build."""
    (names, fields, words), known = json.loads(text), _classes(Exception)

    def built(kind: Any) -> Exception:  # The parameters of `__init__` need not be the `args`.
        error: Exception = kind.__new__(kind, *fields["args"])
        for name, value in fields.items():
            object.__setattr__(error, name, value)
        return error

    for kind in [known[name] for name in names if name in known]:
        with suppress(Exception):
            if str(error := built(kind)) == words:
                return error
        with suppress(Exception):  # Its words come from something that was not stored.
            return built(type(kind.__name__, (kind,), {"__str__": lambda _: words}))
    return Exception(words)


def _classes(base: type[Exception]) -> dict[str, type]:
    """Only classes that are loaded, since a stored name must never make us import anything."""
    found = {_name(base): base}
    for kind in base.__subclasses__():
        found |= _classes(kind)
    return found


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(each) for key, each in value.items())
    return all(map(_is_data, value)) if isinstance(value, list | tuple) else type(value) in _PLAIN
