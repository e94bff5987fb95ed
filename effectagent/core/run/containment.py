"""What may come out of a tool: a result or a `ToolError`, with no key in it.

Only three things pass: cancellation, the process being told to stop, and mistakes in how the
program is put together, which no model can mend.
"""

from collections.abc import Mapping, Sequence

from attrs import evolve

from effectagent.domain import Image, RunError, ToolError, Usage
from effectagent.kernel import Do, Effect, service
from effectagent.kernel.calls import Scheduler
from effectagent.kernel.effects import Y, is_failure, is_mistake, mistake
from effectagent.services import Secrets, ToolOutput
from effectagent.services.seams import Bugs

_scheduler, _secrets = service(Scheduler), service(Secrets)


def contained(error: BaseException, tool: str, kept: type[Y] | None = None) -> Do[ToolError, Y]:
    """Give what a tool has raised as a `ToolError`, unless it is of the `kept` kind."""
    if isinstance(error, (GeneratorExit, kept or ())) or (yield from _passes(error)):
        raise error
    if not is_failure(error):
        yield from service(Bugs).report(f"the tool {tool} raised", error)
    return error.with_traceback(None) if isinstance(error, ToolError) else ToolError(_words(error))


def _passes(error: BaseException) -> Do[bool]:
    if isinstance(error, KeyboardInterrupt | SystemExit) or is_mistake(error):
        return True
    if (yield from _scheduler.lacks(error)):
        mistake(error)
        return True
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        if (yield from _passes(inner)):
            return True
    return (yield from _scheduler.is_cancellation(error))


def _words(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(_words, error.exceptions[:10]))
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def masked(work: Effect[ToolOutput, ToolError | RunError]) -> Do[ToolOutput, ToolError | RunError]:
    """Hide the keys in a call's outcome, before any layer can see them."""
    try:
        output = yield from work
    except ToolError as error:
        if (text := mask(str(error.message), (yield from _secrets.known()))) != error.message:
            raise ToolError(text) from None
        raise
    return without_keys(output, (yield from _secrets.known())) if is_output(output) else output


def is_output(value: object) -> bool:
    """Whether this is a `ToolOutput` that a log can hold. A tool may have put anything in one."""
    if not (isinstance(value, ToolOutput) and isinstance(value.text, str)):
        return False
    images, pins = value.images, value.pins
    return (
        isinstance(value.usage, Usage)
        and (images == () or _all_are(Image, images))
        and (pins == {} or (isinstance(pins, Mapping) and _all_are(str, [*pins, *pins.values()])))
    )


def _all_are(kind: type, values: object) -> bool:
    return isinstance(values, tuple | list) and all(isinstance(each, kind) for each in values)


def without_keys(output: ToolOutput, secrets: Sequence[str]) -> ToolOutput:
    if not secrets:
        return output
    text, pins = mask(output.text, secrets), {k: mask(v, secrets) for k, v in output.pins.items()}
    is_clean = (text, pins) == (output.text, output.pins)
    return output if is_clean else evolve(output, text=text, pins=pins)


MASK = "[hidden-api-key]"


def mask(text: str, secrets: Sequence[str]) -> str:
    """Give the text with a placeholder for each of these secrets."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text
