"""`Agent`: the plain way to declare an agent and to run it."""
