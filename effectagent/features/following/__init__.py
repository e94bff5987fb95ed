"""Following a session and its subagents: their lasting events as one sequence, with cursors."""
