"""Ready-made layers to compose into an interpreter, and the loaders of people's files."""

from typing import TYPE_CHECKING

from effectagent.lazy import exports

if TYPE_CHECKING:
    from effectagent.adapters.a2a import remote_agents
    from effectagent.adapters.agent_files import (
        FileWarning,
        Loaded,
        discover_agents,
        load_agents,
        to_markdown,
    )
    from effectagent.adapters.codec import decode_entry, encode_entry
    from effectagent.adapters.event_json import encode_event
    from effectagent.adapters.mcp import HttpServer, StdioServer, load_mcp_config, mcp_servers
    from effectagent.adapters.providers import providers
    from effectagent.agent.compaction import SlidingWindow, Summarizing
    from effectagent.facade.settings import Settings, load_settings
    from effectagent.facade.stream import Stream
    from effectagent.fleet import temporal, work
    from effectagent.presets.recordings import record, replay
    from effectagent.presets.wiring import approvals, core, defaults, on_event, store
    from effectagent.serving.a2a import a2a_app
    from effectagent.serving.ag_ui import ag_ui_app
else:
    __getattr__ = exports(
        __name__,
        {
            "adapters.a2a": "remote_agents",
            "adapters.agent_files": "FileWarning Loaded discover_agents load_agents to_markdown",
            "adapters.codec": "decode_entry encode_entry",
            "adapters.event_json": "encode_event",
            "adapters.mcp": "HttpServer StdioServer load_mcp_config mcp_servers",
            "adapters.providers": "providers",
            "agent.compaction": "SlidingWindow Summarizing",
            "fleet": "temporal work",
            "presets.recordings": "record replay",
            "serving.a2a": "a2a_app",
            "serving.ag_ui": "ag_ui_app",
            "facade.settings": "Settings load_settings",
            "facade.stream": "Stream",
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
