"""MCP servers, through the official SDK, which is imported only when a server starts."""

from effectagent.backends.mcp.layer import mcp_servers
from effectagent.backends.mcp.servers import HttpServer, StdioServer, load_mcp_config

__all__ = ["HttpServer", "StdioServer", "load_mcp_config", "mcp_servers"]
