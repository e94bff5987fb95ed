from effectagent import Agent, CompactionConfig

agent = Agent("openai/gpt-5", compaction=CompactionConfig(trigger_tokens=100_000))
never = agent.without_compaction()

from effectagent import defaults
from effectagent.kernel import provide, succeed
from effectagent.presets import SlidingWindow
from effectagent.services import Compaction


class Counting(SlidingWindow):
    def summarize(self, view, cut):
        return succeed(f"{len(cut.head)} earlier messages were dropped.")


interpreter = defaults().add(provide(Compaction).using(Counting))
