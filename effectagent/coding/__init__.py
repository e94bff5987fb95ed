"""The coding agent: file and shell tools, the sandbox, undo, settings, hooks and the commands."""
