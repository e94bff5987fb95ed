"""The agent, as pure effect programs. Start with `loop`."""
