from effectagent import Agent, allow
from effectagent.domain import AgentSpec

researcher = AgentSpec(
    "researcher",
    "Searches the company's wiki.",
    url="https://agents.example.com/researcher",
    headers={"Authorization": "Bearer ${RESEARCHER_TOKEN}"},
)
agent = Agent("ollama/qwen3", subagents=[researcher], permissions=[allow("task:researcher")])

from effectagent import defaults
from effectagent.presets import remote_agents

interpreter = defaults().add(remote_agents(timeout=120))
