"""Reasoning that a model wrote into its text, as local models do."""

from __future__ import annotations

import re

# A chat template may write the opening tag itself, and a reply may be cut before the closing one.
_THINKING = re.compile(r"(?ms)\A(?:\s*<think>.*?(?:</think>|\Z)|.*?^</think>)")


def without_thinking(text: str) -> str:
    """The text that follows a leading `<think>` block."""
    return _THINKING.sub("", text, count=1)
