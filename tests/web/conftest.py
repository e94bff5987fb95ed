import os
import subprocess
from pathlib import Path

import pytest

from tests.servers import find


@pytest.fixture(scope="module")
def node():
    """A process with npm's client. Its `node_modules` is on NODE_PATH, or its `.bin` on PATH."""
    folders = [Path(each).parent for each in os.get_exec_path() if each.endswith(".bin")]
    folders += map(Path, os.environ.get("NODE_PATH", "").split(os.pathsep))
    if not (found := [each for each in folders if (each / "@ag-ui/client").is_dir()]):
        reason = "needs npm install @ag-ui/client, with its node_modules on NODE_PATH"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with subprocess.Popen(
        [find("node"), Path(__file__).with_name("client.cjs")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"NODE_PATH": str(found[0])},
    ) as process:
        yield process
        process.kill()
