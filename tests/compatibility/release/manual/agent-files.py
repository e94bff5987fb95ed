from pathlib import Path

from effectagent import Agent
from effectagent.presets import load_agents

Path("reviewer.md").write_text("""\
---
description: Reviews a change for bugs.
tools: Read, Grep, Bash(git diff:*)
compaction:
  triggerTokens: 60000
---
You review code. Report bugs first.
""")

loaded = load_agents("reviewer.md")
assert loaded.warnings == ()
assert loaded.agents[0].tools == ("read", "grep", "bash")
agent = Agent("ollama/qwen3", subagents=loaded.agents)
