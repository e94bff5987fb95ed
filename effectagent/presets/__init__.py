"""The default interpreter, compaction strategies, servers, and the loaders of people's files."""

from typing import TYPE_CHECKING

from effectagent.lazy import export

if TYPE_CHECKING:
    from effectagent.backends.a2a import a2a_app as a2a_app
    from effectagent.backends.ag_ui import ag_ui_app as ag_ui_app
    from effectagent.backends.agent_files import (
        FileWarning as FileWarning,
        Loaded as Loaded,
        discover_agents as discover_agents,
        load_agents as load_agents,
        to_markdown as to_markdown,
    )
    from effectagent.backends.codec import (
        decode_entry as decode_entry,
        encode_entry as encode_entry,
        encode_event as encode_event,
    )
    from effectagent.backends.mcp import (
        HttpServer as HttpServer,
        StdioServer as StdioServer,
        load_mcp_config as load_mcp_config,
    )
    from effectagent.backends.runtimes.stream import Stream as Stream
    from effectagent.backends.temporal.layer import work as work
    from effectagent.coding.settings.layer import (
        Settings as Settings,
        load_settings as load_settings,
    )
    from effectagent.features.compaction.strategies import (
        SlidingWindow as SlidingWindow,
        Summarizing as Summarizing,
    )
    from effectagent.presets.wiring import core as core, defaults as defaults

export(__name__)
