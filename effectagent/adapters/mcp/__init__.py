"""MCP servers, through the official SDK, which is imported only when a server starts."""

from effectagent.adapters.mcp.layer import mcp_servers
from effectagent.adapters.mcp.servers import HttpServer, StdioServer, load_mcp_config

__all__ = ["HttpServer", "StdioServer", "load_mcp_config", "mcp_servers"]
