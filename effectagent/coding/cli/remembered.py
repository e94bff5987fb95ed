"""A session remembers the options of its last run, so that `resume ID` is enough."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from attrs import evolve
from returns.result import Failure, Result
from typer import Option

from effectagent.backends.providers.catalog import split
from effectagent.backends.runtimes.live import run_sync
from effectagent.coding.cli.output import FAILED, stop
from effectagent.coding.cli.setup import (
    FLAG_RULES,
    OVERRIDES,
    Options,
    database,
    merged,
    model_aliases,
    workspace,
)
from effectagent.coding.settings.layer import FORBIDDEN
from effectagent.domain import Profile, Rule, StoreError, View
from effectagent.kernel import service
from effectagent.presets import defaults
from effectagent.rules import id_problem
from effectagent.services import Sessions, Store

Continue = Annotated[bool, Option("--continue", help="Go on with the workspace's latest session.")]


def chosen(session: str | None, latest: bool, options: Options) -> str | None:
    """The session that `--session` or `--continue` names. Exits if they cannot."""
    if session is not None and latest:
        stop("give only one of --session and --continue")
    if session is not None and (problem := id_problem(session)):
        stop(f"--session: {problem}")
    if not latest:
        return session
    folder = workspace(options.dir)
    found = run_sync(service(Store).sessions(), defaults(db=database(options.db)))
    if isinstance(found, Failure):
        stop(found.failure(), FAILED)
    here = [info for info in found.unwrap() if info.workspace == str(folder) and not info.owner]
    if not here:
        stop(f"--continue: there is no session for {folder} yet")
    return max(here, key=lambda info: info.updated).id


def look_up(session: str, db: str | None) -> Result[View, StoreError]:
    return run_sync(service(Sessions).view(session), defaults(db=database(db)))


def completed(options: Options, view: View, *, same_run: bool) -> Options:
    """Fill in what was not given. Only the same run keeps what was allowed."""
    profile, kept = view.profile, view.profile.labels
    # A session must not move to another server unless a flag says so.
    if "model" in options.ambient and profile.model:
        options = evolve(options, model=None, ambient=frozenset())
    if options.agent not in (None, kept.get("agent")):  # Its file beats what is only remembered.
        unset = {key for key in OVERRIDES if getattr(options, key) is None}
        options = evolve(options, ambient=options.ambient | unset)
    model = model_aliases().get(options.model or "", options.model or profile.model)
    stored: dict[str, Any] = {
        "model": model or None,
        "dir": Path(kept.get("dir", view.info.workspace)),
        "agent": kept.get("agent"),
        "effort": profile.effort,
        "on_ask": kept.get("on_ask"),
        "budget_tokens": int(kept["budget_tokens"]) if "budget_tokens" in kept else None,
        "budget_usd": float(kept["budget_usd"]) if "budget_usd" in kept else None,
    }
    if kept.get("sandbox") == "off":
        stored["sandbox"] = False if same_run and not options.sandbox_network else None
    elif "sandbox" in kept and options.sandbox is None:
        stored["sandbox"] = True
        stored["sandbox_network"] = (same_run and kept["sandbox"] == "network") or None
    if split(model)[0] == kept.get("provider"):
        if options.base_url is None and "base_url_withheld" in kept:
            stop("give --base-url again: it had a password or a query, so it was not stored")
        stored["base_url"] = kept.get("base_url")
    if model == profile.model:
        stored["context_window"] = profile.context_window
    if same_run:
        stored |= {"max_steps": profile.max_steps, "plan": "plan" in kept or None}
        stored["forbidden"] = kept.get(FORBIDDEN)
        if "ignore_unobeyed" in kept:
            options = evolve(options, ignore_unobeyed=True)
    restated = {(rule.tool, rule.pattern) for rule in options.rules}
    earlier = [rule for rule in _given_rules(profile) if (rule.tool, rule.pattern) not in restated]
    rules = merged([r for r in earlier if same_run or r.action != "allow"], options.rules)
    missing = {key: value for key, value in stored.items() if getattr(options, key) is None}
    return evolve(options, rules=rules, **missing)


def _given_rules(profile: Profile) -> Sequence[Rule]:
    """Those of the flags, without those of any file. A program's session has no flags."""
    if (flagged := profile.labels.get(FLAG_RULES)) is None:
        return profile.rules[0]
    return [Rule(*fields) for fields in json.loads(flagged)]
