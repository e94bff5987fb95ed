"""Hypothesis strategies for messages, histories and configs."""

from __future__ import annotations

import json
from typing import Any

from hypothesis import strategies as st

from effectagent.domain import (
    AssistantMessage,
    CompactionConfig,
    Message,
    ToolCall,
    ToolResult,
    UserMessage,
)

__all__ = ["configs", "histories", "messages", "texts"]

_SAMPLES = ("plain words ", '{"id": 12, "ok": true}, ', "def f(x):\n    return x\n", "上下文窗口。")


def texts(max_repeats: int = 200) -> st.SearchStrategy[str]:
    """Text that is never blank: anything short, or prose, JSON, code or Chinese at length."""
    long = st.builds(str.__mul__, st.sampled_from(_SAMPLES), st.integers(1, max_repeats))
    return st.text(min_size=1, max_size=30).filter(str.strip) | long


@st.composite
def histories(draw: st.DrawFn, max_turns: int = 12, max_repeats: int = 200) -> list[Message]:
    """Messages that a provider would accept as a request."""
    text = texts(max_repeats)
    history: list[Message] = [UserMessage(draw(text))]
    for turn in range(draw(st.integers(0, max_turns))):
        calls = tuple(
            ToolCall(f"call_{turn}_{n}", "work", json.dumps({"text": draw(texts(3))}))
            for n in range(draw(st.integers(0, 3)))
        )
        history.append(AssistantMessage(draw(text | st.just("") if calls else text), calls))
        history += [ToolResult(c.id, c.name, draw(text), draw(st.booleans())) for c in calls]
        if not calls or draw(st.integers(0, 5)) == 5:
            history.append(UserMessage(draw(text)))
    return history


def messages() -> st.SearchStrategy[Message]:
    """One message of any kind."""
    return histories(max_turns=1).flatmap(st.sampled_from)


def configs() -> st.SearchStrategy[CompactionConfig]:
    """Valid configs, with any keys set, to values from the sensible to the extreme."""
    keys: dict[str, st.SearchStrategy[object]] = {
        "trigger_tokens": st.integers(0, 200_000),
        "trigger_messages": st.integers(0, 60),
        "reserved": st.integers(0, 100_000),
        "keep_tokens": st.integers(-1, 100_000),
        "keep_messages": st.integers(0, 50),
        "keep_tokens_min": st.integers(0, 4000),
        "keep_tokens_max": st.integers(4000, 100_000),
        "keep_tokens_ratio": st.floats(0.01, 1),
        "keep_user_tokens": st.integers(-1, 50_000),
        "keep_instruction_tokens": st.integers(-1, 50_000),
        "keep_notes_tokens": st.integers(-1, 50_000),
        "summary_prompt": st.sampled_from(["{messages}", 'As {"notes": []}:\n{messages}']),
        "flush_before_compact": st.booleans(),
        "offload_before_compact": st.booleans(),
    }
    chosen: st.SearchStrategy[dict[str, Any]] = st.fixed_dictionaries({}, optional=keys)
    return chosen.map(lambda given: CompactionConfig(**given))
