"""Ready-made layers to compose into an interpreter, and the loaders of people's files."""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.backends.a2a import a2a_app, remote_agents
    from effectagent.backends.ag_ui import ag_ui_app
    from effectagent.backends.agent_files import (
        FileWarning,
        Loaded,
        discover_agents,
        load_agents,
        to_markdown,
    )
    from effectagent.backends.codec import decode_entry, encode_entry, encode_event
    from effectagent.backends.mcp import HttpServer, StdioServer, load_mcp_config, mcp_servers
    from effectagent.backends.providers import providers
    from effectagent.backends.recordings import record, replay
    from effectagent.backends.runtimes.stream import Stream
    from effectagent.backends.temporal.layer import temporal, work
    from effectagent.coding.settings.layer import Settings, load_settings
    from effectagent.features.compaction.strategies import SlidingWindow, Summarizing
    from effectagent.presets.wiring import approvals, core, defaults, on_event, store
else:
    __getattr__ = exports(
        __name__,
        {
            "backends.a2a": "a2a_app remote_agents",
            "backends.agent_files": "FileWarning Loaded discover_agents load_agents to_markdown",
            "backends.codec": "decode_entry encode_entry encode_event",
            "backends.mcp": "HttpServer StdioServer load_mcp_config mcp_servers",
            "backends.providers": "providers",
            "features.compaction.strategies": "SlidingWindow Summarizing",
            "backends.temporal.layer": "temporal work",
            "backends.recordings": "record replay",
            "backends.ag_ui": "ag_ui_app",
            "coding.settings.layer": "Settings load_settings",
            "backends.runtimes.stream": "Stream",
            "presets.wiring": "approvals core defaults on_event store",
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
    "approvals",
    "core",
    "decode_entry",
    "defaults",
    "discover_agents",
    "encode_entry",
    "encode_event",
    "load_agents",
    "load_mcp_config",
    "load_settings",
    "mcp_servers",
    "on_event",
    "providers",
    "record",
    "remote_agents",
    "replay",
    "store",
    "temporal",
    "to_markdown",
    "work",
]
