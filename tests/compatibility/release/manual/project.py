from effectagent import defaults
from effectagent.presets import StdioServer, load_mcp_config, mcp_servers

servers, warnings = load_mcp_config(".", trusted=False)
servers["db"] = StdioServer("db-server", ["--read-only"])
interpreter = defaults(workspace=".").add(mcp_servers(servers, timeout=300))
