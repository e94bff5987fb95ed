"""The `checkpoints` layer, which takes snapshots around each call that may write."""

import os
from collections import deque

from effectagent import RunError, ToolContext, ToolError, around, kernel
from effectagent.backends.local.config import data_folder
from effectagent.coding.undo.rewinding import moving
from effectagent.coding.undo.snapshots import Checkpointed, Checkpoints, Snapshot
from effectagent.coding.undo.store import GitCheckpoints
from effectagent.domain import RewindError, Source, StoreError, ToolCall, View, Warned
from effectagent.domain.log import Spawned
from effectagent.features.jobs.services import Jobs
from effectagent.kernel import Do, Effect, Interpreter, Layer, attempt, effect, ensuring, service
from effectagent.services import Events, Exit, Files, Sessions, Store, ToolOutput, Tools

_Paths = tuple[str, ...]
_Command = Effect[Exit, ToolError]
_CLOSING_SECONDS = 120
_token = service(kernel.Entropy).token()
_checkpoints, _sessions, _store = service(Checkpoints), service(Sessions), service(Store)


def checkpoints(folder: str | os.PathLike[str] | None = None) -> Layer:
    """Record the workspace around each tool call that may write, so that a rewind restores files.

    It needs git, and never touches the workspace's own repository. If a checkpoint cannot be taken,
    the run warns and goes on. Deleting or pruning a session frees its checkpoints. They are kept in
    `folder`, by default in the user's data folder, as in the CLI.
    """
    kept = GitCheckpoints(data_folder() / "checkpoints" if folder is None else folder)
    return Interpreter(kernel.provide(Checkpoints).value(kept), checkpointing())


def checkpointing() -> Layer:
    """The same for any `Checkpoints` service."""
    warned: deque[tuple[str, str]] = deque(maxlen=1000)

    @effect
    def mark(
        view: View, call: str, done: bool, job: _Paths | None = None, named: _Paths = ()
    ) -> Do[None, RunError | ToolError]:
        """A subagent's marks go in the root's log, so that one log tells all that was changed."""
        root = view.info if view.info.parent is None else (yield from _store.find(view.info.root))
        workspace = (yield from service(Files).locate(".")).workspace
        try:
            taken = yield from _checkpoints.take(root, workspace, named)
        except RewindError as error:
            taken = Snapshot(workspace, "")
            if (root.id, error.message) not in warned:
                warned.append((root.id, error.message))
                problem = f"no checkpoint was taken, so a rewind may miss changes: {error}"
                yield from service(Events).emit(Warned(view.source, problem))
        entry = {f"checkpoint-{call}-{int(done)}": Checkpointed(call, taken, done, job, named)}
        yield from _sessions.append(root.id, entry)

    @around(Tools.run)
    def marking(
        inner: Tools, call: ToolCall, context: ToolContext
    ) -> Do[ToolOutput, ToolError | RunError]:
        view, spec = context.view, context.view.briefing.by_name.get(call.name)
        # The calls of a subagent or a program pass here themselves.
        if spec and (spec.read_only or spec.delegates or spec.nests):
            return (yield from inner.run(call, context))
        name = f"{context.key}-{(yield from _token)}"
        needed = (yield from attempt(inner.needs(call, context))).value_or(())
        edits = (access for access in needed if access.family == "edit")
        # These are recorded even if git ignores them.
        named = tuple({a.target: 0 for a in edits if not {"", ".", ".."} & {*a.target.split("/")}})
        yield from mark(view, name, False, named=named)
        # The work is done, so its result must be stored even if this mark cannot be.
        closing = attempt(mark(view, name, True, named=named))
        return (yield from ensuring(inner.run(call, context), closing, _CLOSING_SECONDS))

    # A background command writes between calls too. Its marks span it, but only to the end of the
    # run that started it, since the user may edit for hours beside a server.
    spanned: dict[str, dict[str, View]] = {}

    @effect
    def close(session: str, *names: str) -> Do[None]:
        for name in names:
            if view := spanned.get(session, {}).pop(name, None):
                yield from attempt(mark(view, name, True, ()))

    @around(Jobs.command)
    def spanning(
        inner: Jobs, context: ToolContext, job: Spawned, work: _Command, writes: _Paths
    ) -> Do[ToolOutput, ToolError | RunError]:
        session, name = context.view.info.id, f"{job.id}-{(yield from _token)}"
        yield from mark(context.view, name, False, writes)
        spanned.setdefault(session, {})[name] = context.view
        closing = close(session, name)
        started = inner.command(context, job, ensuring(work, closing, _CLOSING_SECONDS), writes)
        return (yield from started.lash(lambda error: closing.bind(lambda _: kernel.fail(error))))

    @around(Sessions.release)
    def ending(inner: Sessions, session: str) -> Effect[None]:
        if session not in spanned:
            return inner.release(session)
        closing = close(session, *spanned[session]).map(lambda _: spanned.pop(session, None))
        return ensuring(kernel.shield(closing), inner.release(session)).map(lambda _: None)

    return Interpreter(marking, spanning, ending, moving(), _sharing, _freeing)


@around(Sessions.fork)
def _sharing(inner: Sessions, session: str) -> Do[str, StoreError]:
    copy = yield from inner.fork(session)
    sharing = _checkpoints.share((yield from _store.find(session)), (yield from _store.find(copy)))
    yield from _or_warn(sharing, copy, "the copy may lose its checkpoints")
    return copy


@around(Store.delete)
def _freeing(inner: Store, session: str) -> Do[None, StoreError]:
    info = (yield from attempt(inner.find(session))).value_or(None)
    yield from inner.delete(session)
    if info and info.parent is None:
        yield from _or_warn(_checkpoints.release(info), session, "its checkpoints were not freed")


def _or_warn(work: Effect[None, RewindError], session: str, problem: str) -> Do[None]:
    if error := (yield from kernel.catch(RewindError)(work)):
        warning = Warned(Source(session, session), f"{session}: {problem}: {error}")
        yield from service(Events).emit(warning)
