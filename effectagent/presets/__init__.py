"""The default interpreter, compaction strategies, servers, and the loaders of people's files."""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.backends.a2a import a2a_app
    from effectagent.backends.ag_ui import ag_ui_app
    from effectagent.backends.agent_files import (
        FileWarning,
        Loaded,
        discover_agents,
        load_agents,
        to_markdown,
    )
    from effectagent.backends.codec import decode_entry, encode_entry, encode_event
    from effectagent.backends.mcp import HttpServer, StdioServer, load_mcp_config
    from effectagent.backends.runtimes.stream import Stream
    from effectagent.backends.temporal.layer import work
    from effectagent.coding.settings.layer import Settings, load_settings
    from effectagent.features.compaction.strategies import SlidingWindow, Summarizing
    from effectagent.presets.wiring import core, defaults
else:
    __getattr__ = exports(
        __name__,
        {
            "backends.a2a": "a2a_app",
            "backends.agent_files": "FileWarning Loaded discover_agents load_agents to_markdown",
            "backends.codec": "decode_entry encode_entry encode_event",
            "backends.mcp": "HttpServer StdioServer load_mcp_config",
            "features.compaction.strategies": "SlidingWindow Summarizing",
            "backends.temporal.layer": "work",
            "backends.ag_ui": "ag_ui_app",
            "coding.settings.layer": "Settings load_settings",
            "backends.runtimes.stream": "Stream",
            "presets.wiring": "core defaults",
        },
    )

__all__ = [
    "FileWarning",
    "HttpServer",
    "Loaded",
    "Settings",
    "SlidingWindow",
    "StdioServer",
    "Stream",
    "Summarizing",
    "a2a_app",
    "ag_ui_app",
    "core",
    "decode_entry",
    "defaults",
    "discover_agents",
    "encode_entry",
    "encode_event",
    "load_agents",
    "load_mcp_config",
    "load_settings",
    "to_markdown",
    "work",
]
