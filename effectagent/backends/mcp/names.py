"""MCP tool names, made safe for every provider."""

from __future__ import annotations

import re
import zlib

MAX_NAME = 64
_MAX_SERVER = 32
_UNSAFE = re.compile(r"[^A-Za-z0-9_*-]")  # `*` stays, for the patterns in agent files.


def tool_name(server: str, tool: str) -> str:
    """`mcp__SERVER__TOOL`. What is too long is cut, and told apart by a checksum."""
    prefix = f"mcp__{_fit(server, _MAX_SERVER)}__"
    return prefix + _fit(tool, MAX_NAME - len(prefix))


def _fit(name: str, room: int) -> str:
    safe = _UNSAFE.sub("_", name)
    return safe if len(safe) <= room else f"{safe[: room - 9]}_{zlib.crc32(safe.encode()):08x}"
