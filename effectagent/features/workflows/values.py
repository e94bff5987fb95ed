"""Arguments, results and errors as text for the log, and back again."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Generator
from contextlib import suppress
from hashlib import blake2b
from typing import Any, get_args, get_origin

import attrs
import msgspec

from effectagent.domain import RunError
from effectagent.features.function_tools.schema import Shape
from effectagent.features.function_tools.signatures import hint_of
from effectagent.kernel import Do, Effect, is_failure, mistake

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
        KINDS[json.dumps(self.shape.schema, sort_keys=True)] = self

    def dump(self, value: Any, name: str) -> str:
        """Fail now for a value that a later run would not get back."""
        try:
            text = msgspec.json.encode(self.shape.to_data(value)).decode()
            back = self.load(text)
        except (TypeError, ValueError) as error:
            raise mistake(TypeError(f"{name} does not fit its declared type: {error}")) from None
        if self._bare and back != value:
            raise mistake(TypeError(f"declare the type of {name}, so that it comes back the same"))
        return text

    def load(self, text: str) -> Any:
        return self.shape.decode(text)

    def recall(self, text: str, name: str) -> Any:
        try:
            return self.load(text)
        except ValueError as error:
            problem = f"what is stored for {name} no longer fits its declared type: {error}"
            raise mistake(WorkflowChanged(problem, name)) from None


KINDS: dict[str, Kind] = {}
"""Those that this process has met, by their schemas, to check an answer when it is given."""

kind_of: Callable[[Any], Kind] = functools.lru_cache(maxsize=1024)(Kind)
for _hint in _PLAIN:
    kind_of(_hint)


def result_kind(function: Callable[..., Any]) -> Kind:
    hint = hint_of(function, "return")
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Do, Effect, Generator):
        hint = parts[-1] if origin is Generator else parts[0]
    return Kind(hint)


def described(arguments: Any) -> str:
    """Arguments as JSON, to show them and to tell whether a later run has the same ones."""
    text = msgspec.json.encode(arguments, enc_hook=_opaque, order="deterministic")
    if len(text) <= _SHOWN:
        return text.decode()
    digest = blake2b(text, digest_size=16).hexdigest()
    return json.dumps({"start": text[:_SHOWN].decode(errors="ignore"), "digest": digest})


def _opaque(value: Any) -> Any:
    """An object with no JSON form, such as a client, is new in each process."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, str | int | float):  # A subclass.
        return str(value)
    return str(value) if hasattr(value, "__fspath__") else f"<{type(value).__name__}>"


def dump_error(error: Exception) -> str:
    """Its classes by name, and those of its attributes that JSON can hold."""
    kind: Any = type(error)
    names = attrs.fields_dict(kind) if attrs.has(kind) else vars(error)
    fields = {name: value for name in names if _is_data(value := getattr(error, name))}
    return json.dumps(
        {
            "classes": [_name(each) for each in kind.__mro__],
            "args": [each if _is_data(each) else repr(each) for each in error.args],
            "fields": fields,
            "text": str(error),
            "expected": is_failure(error),
        }
    )


def was_expected(text: str) -> bool:
    """Whether the error that `dump_error` wrote was a typed failure."""
    return bool(json.loads(text)["expected"])


def load_error(text: str) -> Exception:
    """The nearest error that this process can build."""
    data, known = json.loads(text), _classes(Exception)
    error = Exception(data["text"])
    for kind in reversed([known[name] for name in data["classes"] if name in known]):
        with suppress(Exception):
            made = _built(kind, data)
            if not _says(made, data["text"]):
                made = _built(
                    type(kind.__name__, (kind,), {"__str__": lambda _: data["text"]}), data
                )
            error = made
    return error


def _built(kind: Any, data: Any) -> Exception:
    """With no call of `__init__`, whose parameters need not be the error's `args`."""
    error: Exception = kind.__new__(kind, *data["args"])
    defaults = attrs.fields(kind) if attrs.has(kind) else ()
    fields = {each.name: each.default for each in defaults} | data["fields"]
    for name, value in {**fields, "args": tuple(data["args"])}.items():
        object.__setattr__(error, name, value)
    return error


def _says(error: Exception, text: str) -> bool:
    with suppress(Exception):
        return str(error) == text
    return False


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
