"""The `sandbox` layer."""

import posixpath
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import cast

import anyio.to_thread
from attrs import evolve, frozen

from effectagent import domain, kernel
from effectagent.coding.sandbox.box import Box, Launch
from effectagent.coding.sandbox.policy import Policy
from effectagent.coding.tools.bash import Confinement
from effectagent.domain import Continue, Done, Paused, Rule, RunError, ToolCall, ToolError
from effectagent.kernel import Do, Effect, Layer, around, blocking, effect, provide, service
from effectagent.services import Events, Exit, Files, Loop, Shell, ToolContext, ToolOutput, Tools

_REFUSED = re.compile(r"(?i)read-only file system|\bEROFS\b|resource busy|\bEBUSY\b")
_DENIED = re.compile(r"(?i)permission denied|not permitted|\bEACCES\b|\bEPERM\b|no new privileges")
_OFFLINE = re.compile(
    r"(?i)network is unreachable|name resolution|not resolve|service not known|dns error"
    r"|connection ?refused|(failed to|couldn't|could not) connect|ENETUNREACH|EAI_AGAIN|ENOTFOUND"
)


def sandbox(*, network: bool = False) -> Layer:
    """Run every shell command under bubblewrap, confined by the agent's permission rules.

    A command can write only to the workspace, a private /tmp, and what an `edit` rule allows. It
    cannot see what `read` denies or guards. Of your home folder and your environment it sees only
    what toolchains need, and what a rule such as `allow("env:DATABASE_URL")` names. In return,
    `bash` needs no approval by default. MCP servers and your own Python tools stay outside. Without
    bubblewrap, the run fails. Commands share a loopback network of their own, unless `network`
    gives them this machine's.
    """
    if not isinstance(network, bool):
        raise TypeError(f"network is True or False, not {network!r:.60}")

    @asynccontextmanager
    async def opened() -> AsyncIterator[Sandbox]:
        box = Box(network)
        try:
            yield Sandbox(box)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(box.close)

    # A guard is next to the shell, so whatever another layer adds to a command is confined too.
    confining = kernel.guard(Shell.run, _running)
    boxed = provide(Confinement).owning(opened)
    return kernel.Interpreter(boxed, _checking, _naming_the_caller, confining)


@frozen
class Sandbox(Confinement):
    """The box of this open interpreter, and the rules of the agent whose tool is running."""

    box: Box
    rules: tuple[tuple[Rule, ...], ...] = ((),)


_SANDBOX = cast("Effect[Sandbox]", kernel.provided(Confinement))


class _Confined(str):
    """A line that a second sandbox layer need not wrap again. No model can write one."""


@around(Loop.step)
def _checking(inner: Loop, session: str) -> Do[Continue | Paused | Done, RunError]:
    box = (yield from _SANDBOX).box
    if not box.is_open:
        try:
            yield from blocking(box.open)
        except OSError as error:
            raise RunError(str(error), session=session) from None
    for launch in box.running:  # A background job may run for days.
        yield from _warning(partial(box.appeared, launch))
    return (yield from inner.step(session))


@effect
def _warning(look: Callable[[], list[str]]) -> Do[list[str]]:
    """Tell the user of the protected paths that have appeared."""
    try:
        found = yield from blocking(look)
    except (OSError, ValueError):
        return []
    for path in found:
        problem = f"{path} appeared while a sandboxed command ran. Unless you made it, check it"
        yield from service(Events).emit(domain.Warned(domain.Source(), problem))
    return found


@around(Tools.run)
def _naming_the_caller(
    inner: Tools, call: ToolCall, context: ToolContext
) -> Do[ToolOutput, ToolError | RunError]:
    ruled = evolve((yield from _SANDBOX), rules=context.view.profile.rules)
    return (yield from kernel.locally(inner.run(call, context), provide(Confinement).value(ruled)))


@effect
def _running(inner: Shell, command: str, timeout: float) -> Do[Exit, ToolError]:
    if isinstance(command, _Confined):
        return (yield from inner.run(command, timeout))
    now, here = (yield from _SANDBOX), (yield from service(Files).locate("."))
    box, policy = now.box, Policy(now.rules, here.workspace, here.home)

    @effect
    def use(launch: Launch) -> Do[Exit, ToolError]:
        ended = yield from inner.run(_Confined(launch.line), timeout)
        appeared = yield from release(launch)
        notes = [f"[No command may make {path}, so the user was told of it.]" for path in appeared]
        notes += _likely_cause(command, ended, launch, box.network)
        output = "\n".join(filter(None, (ended.output.rstrip("\n"), *notes)))
        return evolve(ended, output=output) if notes else ended

    def release(launch: Launch) -> Effect[list[str]]:
        return _warning(partial(box.finish, launch))

    def prepare() -> Launch:
        try:
            return box.prepare(command, policy)
        except (OSError, ValueError) as error:
            raise ToolError(f"The sandbox failed: {error}.") from None

    return (yield from kernel.bracket(blocking(prepare), use, release))


def _likely_cause(command: str, ended: Exit, launch: Launch, network: bool) -> list[str]:
    """A pipe or a later command may hide the status, so a refusal in the output is enough."""
    failed, output, limits = ended.status != 0, ended.output, []
    survey = launch.survey
    names = ["~", "$HOME", *(n for path in survey.hidden if len(n := posixpath.basename(path)) > 2)]
    named = any(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", command) for name in names)
    denied = bool(_DENIED.search(output))
    reserved = any(f"{posixpath.basename(path)}: Is a dir" in output for path in survey.locked)
    if _REFUSED.search(output) or reserved or (failed and denied):
        limits.append("only the workspace and /tmp are writable, and some files are protected")
    if (failed and denied) or (named and (failed or denied or "No such file" in output)):
        limits.append("secrets, the home folder and what the rules forbid reading are hidden")
    if survey.withheld and "not a git repository" in output.lower():
        limits.append(
            f"the git repository is hidden, since it holds copies of {survey.withheld}, which is. "
            "The user can allow reading that file, or run git outside"
        )
    if not network and (_OFFLINE.search(output) or (failed and "://" in command)):
        limits.append("there is no network, apart from servers that were started in it")
    if not limits:
        return []
    return [f"[The sandbox is the likely cause: {'; '.join(limits)}. Do not try to get round it.]"]
