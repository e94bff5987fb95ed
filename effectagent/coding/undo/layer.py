"""The `checkpoints` layer."""

from __future__ import annotations

import os

from effectagent.coding.undo.checkpointing import checkpointing
from effectagent.coding.undo.store import GitCheckpoints
from effectagent.kernel import Interpreter, Layer, provide
from effectagent.services.checkpoints import Checkpoints


def checkpoints(folder: str | os.PathLike[str] | None = None) -> Layer:
    """Record the workspace around each tool call that may write, so that a rewind restores files.

    It needs git, and never touches the workspace's own repository. If a checkpoint cannot be
    taken, the run warns and goes on. Deleting or pruning a session frees its checkpoints.

    Args:
        folder: Where to keep them. The default is in the user's data folder, as in the CLI.
    """
    if folder is None:
        import platformdirs

        folder = platformdirs.user_data_path("effectagent") / "checkpoints"
    return Interpreter(provide(Checkpoints).value(GitCheckpoints(folder)), checkpointing())
