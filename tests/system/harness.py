"""Calling one tool as the loop would, on a real folder or on doubles."""

import json

from returns.result import Failure

from effectagent.backends.local.files import LocalFiles
from effectagent.backends.local.shell import LocalShell
from effectagent.backends.runtimes.live import run_sync
from effectagent.core.run.permissions import verdict
from effectagent.domain import Profile, SessionInfo, View
from effectagent.kernel import service
from effectagent.layers import store
from effectagent.presets import core
from effectagent.services import Model, Sessions, ToolContext, ToolOutput
from effectagent.services.system import Files, Shell
from effectagent.testing import ScriptedModel


def local(folder):
    interpreter = core().add(store(None)).provide(Model, ScriptedModel())
    return interpreter.provide(Files, LocalFiles(folder)).provide(Shell, LocalShell(folder))


def context(*rules):
    return ToolContext(View(SessionInfo("s", "s"), profile=Profile(rules=(rules,))), "key")


def calling(tool, *rules, **arguments):
    running = tool.run(json.dumps(arguments), context(*rules))
    return service(Sessions).create("s").bind(lambda _: running)


def call(tool, folder, *rules, **arguments):
    """What the model gets from a call that was allowed."""
    result = run_sync(calling(tool, *rules, **arguments), local(folder))
    if isinstance(result, Failure):
        return ToolOutput(result.failure().message, is_error=True)
    return result.unwrap()


def judge(tool, folder, *rules, **arguments):
    """The strictest verdict on what the call would do."""
    accesses = run_sync(tool.needs(json.dumps(arguments), context(*rules)), local(folder)).unwrap()
    return max((verdict([rules], a) for a in accesses), key=("allow", "ask", "deny").index)


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder
