"""`ask_user`: the model puts a question to the person that it works for."""

from __future__ import annotations

from functools import partial

from effectagent.features.function_tools.external import waiting
from effectagent.features.function_tools.function import tool


@partial(waiting, message="question")
@tool
def ask_user(question: str, options: tuple[str, ...] = ()) -> str:
    """Ask the user a question and wait for the answer. Use it only if you cannot go on without.

    Args:
        options: Answers to suggest. The user may give another.
    """
    raise TypeError("only a person can answer ask_user")
