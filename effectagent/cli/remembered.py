"""A session remembers the options that it was started with, so that `resume ID` is enough."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from attrs import evolve
from returns.result import Result

from effectagent.cli.setup import Options, database
from effectagent.domain import StoreError, View
from effectagent.kernel import service
from effectagent.presets import defaults
from effectagent.runtimes.live import run_sync
from effectagent.services import Sessions


def labels(options: Options, model: str) -> dict[str, str]:
    """What the log does not hold anyway. A URL that may carry a secret is not kept."""
    url = urlsplit(options.base_url or "")
    kept = {
        "provider": model.partition("/")[0],
        "base_url": None if "@" in url.netloc or url.query else options.base_url,
        "agent": options.agent,
        "on_ask": options.on_ask,
        "max_tokens": options.max_tokens,
        "max_cost": options.max_cost,
    }
    return {key: str(value) for key, value in kept.items() if value is not None}


def look_up(session: str, db: str | None) -> Result[View, StoreError]:
    return run_sync(service(Sessions).view(session), defaults(db=database(db)))


def completed(options: Options, view: View, *, same_run: bool) -> Options:
    """Fill in what was not given. Only the same run keeps what was allowed."""
    profile, kept = view.profile, view.info.labels
    model = options.model or profile.model
    stored: dict[str, Any] = {
        "model": model or None,
        "dir": Path(view.info.workspace),
        "agent": kept.get("agent"),
        "on_ask": kept.get("on_ask"),
        "max_tokens": int(kept["max_tokens"]) if "max_tokens" in kept else None,
        "max_cost": float(kept["max_cost"]) if "max_cost" in kept else None,
    }
    if model.partition("/")[0] == kept.get("provider"):
        stored["base_url"] = kept.get("base_url")
    if model == profile.model:
        stored["context_window"] = profile.context_window
    if same_run:
        stored["max_steps"] = profile.max_steps
    earlier = [r for r in profile.rules[0] if same_run or r.action != "allow"]
    rules = (*(rule for rule in earlier if rule not in options.rules), *options.rules)
    missing = {key: value for key, value in stored.items() if getattr(options, key) is None}
    return evolve(options, rules=rules, **missing)
