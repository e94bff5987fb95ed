"""What goes with a prompt: the files that it mentions with `@`, piped input and pictures."""

from __future__ import annotations

import json
import os
import re
import select
import stat
import sys
from collections.abc import Sequence
from itertools import islice, takewhile
from pathlib import Path

from effectagent import domain, run_sync
from effectagent.backends.local.attachments import attached
from effectagent.backends.local.decoding import decode, is_unicode
from effectagent.coding.cli.output import stop, warn
from effectagent.domain import ModelError, ModelRequest, Reply, ToolError, UserMessage, View
from effectagent.kernel import Do, around, catch, service
from effectagent.services import Files, Model, Sessions

MAX_MENTIONS = 50  # Files that one message has read.
_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,500})"|([^\s"]{1,500}))')
_MAX_PIPED = 50 << 20
_SILENCE = 3.0  # Seconds. A program that starts us may leave a pipe open, and never write to it.


@around(Model.complete)
def reading_mentions(inner: Model, request: ModelRequest) -> Do[Reply, ModelError]:
    """Open the reply to `@file` with a call of `read`, so that rules, hooks and limits all hold."""
    fresh = takewhile(lambda message: isinstance(message, UserMessage), reversed(request.messages))
    mentioned = any("@" in message.text for message in fresh) and not request.source.depth
    if mentioned and request.purpose == "turn" and request.allow_calls:
        looking = service(Sessions).view(request.source.session)
        view = yield from looking.alt(lambda error: ModelError(str(error)))
        paths = (yield from _mentions(view)) if "read" in view.briefing.by_name else []
        calls = [
            domain.ToolCall(f"read_{view.replies}_{n}", "read", json.dumps({"path": path}))
            for n, path in enumerate(paths[:MAX_MENTIONS])
        ]
        if calls:
            return Reply(domain.AssistantMessage("", tuple(calls)))
    return (yield from inner.complete(request))


def _mentions(view: View) -> Do[list[str]]:
    """The files that the user has named since the model last spoke."""
    fresh = takewhile(lambda item: isinstance(item.message, UserMessage), reversed(view.history))
    text = "\n".join(item.message.text for item in [*fresh][::-1] if item.id in view.requests)
    names = (quoted or bare.rstrip(".,;:!?)'") for quoted, bare in _MENTION.findall(text))
    found = []
    for name in islice(filter(None, dict.fromkeys(names)), 20 * MAX_MENTIONS):
        at = yield from catch(ToolError)(service(Files).locate(name))
        if not isinstance(at, ToolError) and at.kind in ("file", "folder"):
            found.append(name)
    return found


def piped() -> str:
    """All of standard input. It must be text."""
    data = sys.stdin.buffer.read(_MAX_PIPED + 1)
    if len(data) > _MAX_PIPED:
        stop("standard input is over 50 MB: save it as a file, and name that in the prompt")
    found = decode(data)
    if found is None or "\0" in found.text[:8192]:
        stop("standard input is binary, not text")
    if not is_unicode(found.encoding):
        warn(f"standard input is read as {found.encoding}, so some letters may be wrong")
    return found.text


def offered() -> str:
    """Standard input, if a file or a pipe that speaks was put there for us."""
    try:
        mode = os.fstat(number := sys.stdin.fileno()).st_mode
        if stat.S_ISREG(mode):  # One that is partly read belongs to a `while read` loop.
            return "" if os.lseek(number, 0, os.SEEK_CUR) else piped()
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            return ""
        if os.name != "posix" or select.select([number], [], [], _SILENCE)[0]:
            return piped()
    except (OSError, ValueError):  # It is closed, or a stand-in with no descriptor.
        return ""
    advice = "pass --stdin to wait for it, or add < /dev/null"
    warn(f"standard input was silent for {_SILENCE:g} s, so it is not sent: {advice}")
    return ""


def pictures(paths: Sequence[Path]) -> Sequence[domain.Image]:
    """Read now, so that no session is made if one cannot be sent."""
    found = run_sync(attached("", paths)).alt(lambda error: stop(f"--image: {error}")).unwrap()
    if found.text:
        stop("--image takes a picture or a PDF: pipe a text file in instead")
    return found.images
