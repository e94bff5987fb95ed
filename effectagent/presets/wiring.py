"""Ready-made layers, and the interpreter that most programs start from."""

import functools
import os
from typing import Any

from effectagent import services
from effectagent.backends.bugs import LoggedBugs
from effectagent.backends.keys import is_key, provider_keys
from effectagent.backends.stores.memory import MemoryStore
from effectagent.core.run.guards import GUARDS
from effectagent.core.run.loop import AgentLoop
from effectagent.core.run.questions import LoggedQuestions
from effectagent.core.run.toolbox import Toolbox
from effectagent.core.session.sessions import LoggedSessions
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
from effectagent.kernel import Interpreter, Layer, provide
from effectagent.presets import basics
from effectagent.services import Bugs, Questions, Rewinds, Secrets, Store

StrPath = str | os.PathLike[str]


@functools.cache
def core() -> Interpreter:
    """The agent itself. It still needs a `Model` and a `Store`.

    It does no I/O, but for logging and for reading the providers' variables, to mask their keys.
    """
    defaulted: Any = object()  # For a service whose every method has a default.
    return Interpreter(
        provide(services.Loop).using(AgentLoop),
        provide(services.Sessions).using(LoggedSessions),
        provide(services.Compaction).using(Summarizing),
        provide(services.Tasks).using(Subagents),
        provide(services.Tools).using(Toolbox),
        provide(services.SystemPrompt).using(Prompter),
        provide(services.Memory).using(basics.memory_in),
        provide(services.Tokens).value(basics.WeightedBytes()),
        provide(services.Events).value(basics.Unheard()),
        provide(services.Approval).value(Nobody()),
        provide(Questions).value(LoggedQuestions()),
        provide(services.Catalog).value(basics.FixedCatalog()),
        provide(services.Project).value(basics.NoProject()),
        provide(services.Mcp).value(basics.NoServers()),
        provide(services.Remote).value(basics.NoRemote()),
        provide(Secrets).using(_provider_keys),
        provide(Bugs).using(LoggedBugs),
        provide(services.Profiles).using(Resolver),
        provide(Rewinds).value(LoggedRewinds()),
        provide(services.Shortlist).value(defaulted),
        provide(services.Review).value(defaulted),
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


def _provider_keys() -> Secrets:
    keys = {key.strip() for key in provider_keys().values()}
    return basics.FixedSecrets(list(filter(is_key, keys)))


def store(db: StrPath | None = None) -> Layer:
    """A layer that provides the `Store`, where sessions are kept.

    `db` is a SQLite file or a `postgresql://` URL. None keeps them in memory while the layer lasts.
    """
    if db is None or db == ":memory:":
        return provide(Store).value(MemoryStore())
    if isinstance(db, str) and db.startswith(("postgresql://", "postgres://")):
        require("postgres")
        from effectagent.backends.stores.postgres import open_postgres

        return provide(Store).owning(lambda: open_postgres(db))  # A partial's repr shows the URL.
    if isinstance(db, str) and "://" in db:
        raise ValueError(f"db is a file or a postgresql:// URL, not {db.partition('://')[0]}://")
    from effectagent.backends.stores.sqlite import open_sqlite

    return provide(Store).owning(functools.partial(open_sqlite, os.fspath(db)))
