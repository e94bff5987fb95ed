"""Claude Code's command hooks: programs that are told of a prompt, a tool call or a stop."""
