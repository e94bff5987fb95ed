"""Ready-made layers, and the interpreter that most programs start from."""

import functools
import os
from collections.abc import Callable
from contextlib import closing
from types import SimpleNamespace
from typing import Any

from effectagent import services
from effectagent.backends.bugs import LoggedBugs
from effectagent.backends.keys import is_key, provider_keys
from effectagent.backends.stores.memory import MemoryStore
from effectagent.core.run.guards import GUARDS
from effectagent.core.run.loop import AgentLoop
from effectagent.core.run.questions import LoggedQuestions
from effectagent.core.run.toolbox import Toolbox
from effectagent.core.session.sessions import LoggedSessions, unheard
from effectagent.core.session.tokens import estimate
from effectagent.domain import Environment, ToolError
from effectagent.extras import require
from effectagent.features.agent_code import AGENT_CODE
from effectagent.features.callbacks import Nobody
from effectagent.features.compaction.strategies import Summarizing
from effectagent.features.jobs.board import JOBS
from effectagent.features.memory import following_deletes, following_rewinds
from effectagent.features.mending import Forgiving
from effectagent.features.profiles import Resolver
from effectagent.features.refusals import Guessing
from effectagent.features.retry import retry
from effectagent.features.rewinds import LoggedRewinds, without_checkpoints
from effectagent.features.subagents import Subagents
from effectagent.features.system_prompt import Prompter
from effectagent.features.tool_search import holding_back
from effectagent.kernel import Interpreter, Layer, fail, provide, service
from effectagent.services import Bugs, Questions, Rewinds, Secrets, Store

StrPath = str | os.PathLike[str]
_NO_REMOTE = "this interpreter cannot call remote agents"


@functools.cache
def core() -> Interpreter:
    """The agent itself. It still needs a `Model` and a `Store`.

    It does no I/O, but for logging and for reading the providers' variables, to mask their keys.
    """
    here = Environment("/workspace", git=False, platform="unknown")
    return Interpreter(
        provide(services.Loop).using(AgentLoop),
        provide(services.Sessions).using(LoggedSessions),
        provide(services.Compaction).using(Summarizing),
        provide(services.Tasks).using(Subagents),
        provide(services.Tools).using(Toolbox),
        provide(services.SystemPrompt).using(Prompter),
        provide(services.Memory).value(service(Store)),
        _plain(services.Tokens, estimate=estimate),
        _plain(services.Events, emit=unheard),
        provide(services.Approval).value(Nobody()),
        provide(Questions).value(LoggedQuestions()),
        _plain(services.Catalog, tools=dict, agents=tuple, aliases=dict),
        _plain(
            services.Project,
            environment=lambda: here,
            instructions=tuple,
            instructions_for=lambda path: (),
            skills=tuple,
            skill=lambda name: fail(ToolError(f"No skill is named {name!r}.")),
        ),
        _plain(services.Mcp, tools=dict, instructions=tuple),
        _plain(services.Remote, call=lambda *_, **__: fail(ToolError(_NO_REMOTE))),
        provide(Secrets).using(_provider_keys),
        provide(Bugs).using(LoggedBugs),
        provide(services.Profiles).using(Resolver),
        provide(Rewinds).value(LoggedRewinds()),
        _plain(services.Shortlist),
        _plain(services.Review),
        provide(services.Mending).value(Forgiving()),
        provide(services.Refusals).value(Guessing()),
        AGENT_CODE,
        holding_back,
        following_rewinds,
        following_deletes,
        without_checkpoints,
        JOBS,
        GUARDS,
    )


def defaults(
    *, workspace: StrPath | None = None, db: StrPath | None = None, base_url: str | None = None
) -> Interpreter:
    """The interpreter for real work, with real models, retries, files, a shell and a store.

    Add layers to change it, as in `defaults(db="sessions.db").add(budget(dollars=2))`.

    Args:
        workspace: The folder to work in, whose instructions and skills are then read. Without it,
            tools work in the current folder and neither is read.
        db: Where sessions are kept: a SQLite file or a `postgresql://` URL. Without it, they are
            kept in memory.
        base_url: Where the models are served. A model named `compatible/...` needs it.
    """
    from effectagent.backends.a2a import remote_agents
    from effectagent.backends.local.files import LocalFiles
    from effectagent.backends.local.project import LocalProject
    from effectagent.backends.local.shell import LocalShell
    from effectagent.backends.providers import providers

    folder = os.getcwd() if workspace is None else workspace
    return core().add(
        store(db),
        providers(base_url=base_url),
        retry(),
        remote_agents(),
        provide(services.Project).value(LocalProject(folder, discover=workspace is not None)),
        provide(services.Files).value(LocalFiles(folder)),
        provide(services.Shell).value(LocalShell(folder)),
    )


def _provider_keys() -> Any:
    keys = list(filter(is_key, {key.strip() for key in provider_keys().values()}))
    return SimpleNamespace(known=lambda: keys)


def _plain(kind: Any, **methods: Callable[..., object]) -> Layer:
    """Provide a service with these functions, and the Protocol's defaults for the rest."""
    return provide(kind).value(SimpleNamespace(**methods))


def store(db: StrPath | None = None) -> Layer:
    """A layer that provides the `Store`, where sessions are kept.

    `db` is a SQLite file or a `postgresql://` URL. None keeps them in memory while the layer lasts.
    """
    if db is None or db == ":memory:":
        return provide(Store).value(MemoryStore())
    if isinstance(db, str) and db.startswith(("postgresql://", "postgres://")):
        require("postgres")
        from effectagent.backends.stores.postgres import PostgresStore

        return provide(Store).owning(lambda: closing(PostgresStore(db)))
    if isinstance(db, str) and "://" in db:
        raise ValueError(f"db is a file or a postgresql:// URL, not {db.partition('://')[0]}://")
    from effectagent.backends.stores.sqlite import SqliteStore

    return provide(Store).owning(lambda: closing(SqliteStore(os.fspath(db))))
