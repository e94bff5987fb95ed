"""Descriptions of MCP servers, the JSON files that hold them, and the names of their tools."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from attrs import field, frozen

from effectagent.backends.local.config import config_folder, opencode_folder
from effectagent.backends.local.text import Warn, lineage, read_json, real
from effectagent.domain.messages import clean

MAX_CLAUDE_STATE = 100_000_000  # Bytes in ~/.claude.json, which also holds its history.

_OPENCODE = ("opencode.json", "opencode.jsonc")
_VARIABLE = re.compile(r"\$\{(?:env:)?([A-Za-z_]\w*)(?::-([^{}]*))?\}")
_CREDENTIAL = re.compile(r"(?i)(?:key|token|secret|password)[= ]([^\s&]+)|://[^\s:/]*:([^\s@]+)@")
MAX_NAME = 64
_MAX_SERVER = 32
_UNSAFE = re.compile(r"[^A-Za-z0-9_*-]")  # `*` stays, for the patterns in agent files.


@frozen
class StdioServer:
    """An MCP server that runs as a program on this machine. Pass it to `mcp_servers`.

    Attributes:
        command: The program to start.
        args: Its arguments.
        env: Its environment variables. Of this process's own, it gets only basics such as PATH.
        cwd: The folder to start it in.
        secrets: More texts to mask in what the server says.
    """

    command: str
    args: Sequence[str] = field(default=(), repr=False, hash=False)
    env: Mapping[str, str] = field(factory=dict, repr=False, hash=False)
    cwd: str | None = None
    secrets: Sequence[str] = field(default=(), kw_only=True, repr=False, eq=False)


@frozen
class HttpServer:
    """An MCP server that is reached over HTTP. Pass it to `mcp_servers`.

    Attributes:
        url: Its address.
        headers: The headers to send with each request.
        sse: Use the older SSE transport, and not streamable HTTP.
        secrets: More texts to mask in what the server says.
    """

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(factory=dict, repr=False, hash=False)
    sse: bool = False
    oauth: Mapping[str, str] = field(factory=dict, kw_only=True, repr=False, hash=False)
    secrets: Sequence[str] = field(default=(), kw_only=True, repr=False, eq=False)


Server: TypeAlias = StdioServer | HttpServer


def can_log_in(server: Server) -> bool:
    """A key that the user has put in the headers is never replaced."""
    return isinstance(server, HttpServer) and "authorization" not in map(str.lower, server.headers)


def redact(server: Server, text: str, tokens: Iterable[str] = ()) -> str:
    """`text` without `tokens`, or anything from the server's description that could be a key."""
    if isinstance(server, StdioServer):
        values, line = [*server.env.values()], " ".join(server.args)
    else:
        values, line = [*server.headers.values(), server.url], server.url
        values += re.findall(r"=([^&]+)", server.url)
    values += [*tokens, *server.secrets, *map("".join, _CREDENTIAL.findall(line))]
    values += [value.rpartition(" ")[2] for value in values]  # The token after `Bearer`.
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= 6:
            text = text.replace(value, "***")
    return text


def describe(entry: object, folder: Path | None = None) -> Server:
    """From the usual dict, with its variables expanded. Raises ValueError, showing no value."""
    if not isinstance(entry, Mapping):
        raise ValueError('it must be an object with a "command" or a "url"')
    secrets: list[str] = []

    def variable(found: re.Match[str]) -> str:
        value = os.environ.get(found[1])
        if value is None and found[2] is None:
            raise ValueError(f"the variable {found[1]} is not set")
        secrets.append(value or "")
        return value or found[2] or ""

    def text(key: str, value: object) -> str:
        if not isinstance(value, str | int | float | os.PathLike):
            raise ValueError(f'"{key}" must hold text')
        written = json.dumps(value) if isinstance(value, int | float) else os.fspath(value)
        return _VARIABLE.sub(variable, written)

    def table(key: str) -> dict[str, str]:
        given = entry.get(key) or {}
        if not isinstance(given, Mapping):
            raise ValueError(f'"{key}" must be an object')
        return {name: text(key, value) for name, value in given.items()}

    if entry.get("url"):
        url, headers = text("url", entry["url"]).strip(), table("headers")
        if not re.match(r"(?i)https?://[^\s/]", url):
            raise ValueError('"url" must start with https:// or http://')
        headers = {name: value.strip() for name, value in headers.items()}
        if not all(part.isascii() and part.isprintable() for part in (*headers, *headers.values())):
            raise ValueError('each of "headers" must be one line of ASCII')
        client = entry.get("oauth")  # Some programs take true or false here.
        oauth = {
            key: text("oauth", " ".join(map(str, value)) if isinstance(value, list) else value)
            for key, value in (client.items() if isinstance(client, Mapping) else ())
        }
        sse = str(entry.get("type")).lower() == "sse"
        return HttpServer(url, headers, sse, oauth=oauth, secrets=secrets)
    if not entry.get("command"):
        raise ValueError('it needs a "command" or a "url"')
    arguments = entry.get("args") or ()
    if not isinstance(arguments, list | tuple):
        raise ValueError('"args" must be a list')
    cwd = Path(folder or "", text("cwd", entry["cwd"])) if entry.get("cwd") else folder
    return StdioServer(
        text("command", entry["command"]),
        tuple(text("args", argument) for argument in arguments),
        table("env"),
        None if cwd is None else str(cwd),
        secrets=secrets,
    )


def load_mcp_config(
    folder: str | os.PathLike[str], *, trusted: bool
) -> tuple[dict[str, Server], list[str]]:
    """Read the servers that the project and its user have for us, Claude Code and opencode.

    It gives the servers by name, for `mcp_servers`, and a list of warnings. The project's servers
    are left out unless it is `trusted`. Of two with one name, the one nearer to `folder` wins.
    """
    servers: dict[str, Server] = {}
    warnings: list[str] = []

    def warn(path: Path, problem: str) -> None:
        warnings.append(clean(f"{path}: {problem}"))

    claimed: set[str] = set()  # Switching a server off also hides one of its name further away.
    for path, entries, cwd, within in declared_servers(real(folder), warn):
        if within is not None and not trusted and not all(map(_is_off, entries.values())):
            warn(path, "its MCP servers were not started; read it, and pass --trust to agree")
            continue
        for name, entry in entries.items():
            if name not in claimed and not _is_off(entry):
                try:
                    servers[clean(name)] = describe(entry, cwd)
                except ValueError as error:
                    warn(path, f"the MCP server {name!r} was not started: {error}")
        claimed.update(entries)
    return servers, warnings


def declared_servers(
    folder: Path, warn: Warn
) -> Iterator[tuple[Path, dict[str, Any], Path, Path | None]]:
    """Each file, nearest first: its servers, where they start, and the repository it came with."""
    levels = lineage(folder)
    claude = Path(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~"), ".claude.json")
    state = read_json(claude, warn, limit=MAX_CLAUDE_STATE)
    for up in reversed(levels):  # What `claude mcp add` keeps for one project.
        own = _table(_table(state, "projects"), str(up))
        off = (own.get(key) for key in ("disabledMcpServers", "disabledMcpjsonServers"))
        names = (str(name) for each in off if isinstance(each, list) for name in each)
        yield claude, _table(own, "mcpServers") | {n: {"disabled": True} for n in names}, up, None
    for up in reversed(levels):
        yield up / ".mcp.json", _entries(up / ".mcp.json", levels[0], warn), up, levels[0]
        for path in (top / name for top in (up, up / ".opencode") for name in _OPENCODE):
            yield path, _opencode(path, levels[0], warn), up, levels[0]
    ours = config_folder() / "mcp.json"
    yield ours, _entries(ours, None, warn), folder, None
    yield claude, _table(state, "mcpServers"), folder, None
    named = filter(None, [os.path.expanduser(os.environ.get("OPENCODE_CONFIG", ""))])
    for path in (*map(Path, named), *(opencode_folder() / name for name in _OPENCODE)):
        yield path, _opencode(path, None, warn), folder, None


def _table(data: object, key: str) -> dict[str, Any]:
    return data[key] if isinstance(data, dict) and isinstance(data.get(key), dict) else {}


def _opencode(path: Path, within: Path | None, warn: Warn) -> dict[str, Any]:
    """Its `mcp` key, in the usual form."""
    data = read_json(path, warn, within=within)
    text = re.sub(r"(?<!\$)\{env:(\w+)\}", r"${\1}", json.dumps(_table(data, "mcp")))
    entries: dict[str, Any] = json.loads(text)
    for entry in entries.values():
        if isinstance(entry, dict) and isinstance(entry.get("command"), list):
            entry["command"], *entry["args"] = entry["command"] or [""]
            entry["env"] = entry.get("environment")
    return entries


def _is_off(entry: object) -> bool:
    return isinstance(entry, dict) and (
        entry.get("disabled") is True or entry.get("enabled") is False
    )


def _entries(path: Path, within: Path | None, warn: Warn) -> dict[str, Any]:
    # The sandbox holds the place of a missing file with a folder.
    data = {} if path.is_dir() else read_json(path, warn, within=within)
    if isinstance(data, dict):
        data = next((data[key] for key in data if key.lower() in ("mcpservers", "servers")), data)
    if not isinstance(data, dict):
        warn(path, 'not read: it must be as {"mcpServers": {"NAME": {"command": "..."}}}')
        return {}
    return {name: entry for name, entry in data.items() if name != "$schema"}


def tool_name(server: str, tool: str) -> str:
    """`mcp__SERVER__TOOL`. What is too long is cut, and told apart by a checksum."""
    prefix = f"mcp__{_fit(server, _MAX_SERVER)}__"
    return prefix + _fit(tool, MAX_NAME - len(prefix))


def _fit(name: str, room: int) -> str:
    safe = _UNSAFE.sub("_", name)
    return safe if len(safe) <= room else f"{safe[: room - 9]}_{zlib.crc32(safe.encode()):08x}"
