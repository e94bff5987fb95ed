"""The options that commands share, and what a session remembers of them."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import attrs
import typer
from attrs import evolve, frozen
from returns.result import Result
from typer import Option

from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.config import data_folder
from effectagent.backends.providers.catalog import split
from effectagent.backends.rules.builtin import is_narrower
from effectagent.backends.runtimes.live import run_sync
from effectagent.coding.cli.output import stop, value_of
from effectagent.coding.cli.project import (
    user_config,
)
from effectagent.coding.settings.layer import FORBIDDEN
from effectagent.domain import Effort, Profile, Rule, StoreError, View
from effectagent.kernel import service
from effectagent.presets import defaults
from effectagent.rules import id_problem
from effectagent.services import Sessions, Store

_ACTIONS: tuple[Literal["allow", "ask", "deny"], ...] = ("allow", "ask", "deny")
FLAG_RULES = "effectagent.rules"  # A label, named so that no program's own is taken for it.

Db = Annotated[
    str | None,
    Option("--db", envvar="EFFECTAGENT_DB", help="A SQLite file or a postgresql:// URL."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Continue = Annotated[bool, Option("--continue", help="Go on with the workspace's latest session.")]


def _option(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, show_default=False, **more)


def _count(help: str, least: int) -> Any:
    return _option(help, min=least, max=2**31 - 1, metavar="N")


def _rule(help: str) -> Any:
    return _option(f"{help} Repeatable.", metavar="RULE")


@frozen
class Options:
    model: Annotated[str | None, _option("PROVIDER/NAME.", envvar="EFFECTAGENT_MODEL")] = None
    base_url: Annotated[str | None, _option("Where the model is served.", metavar="URL")] = None
    context_window: Annotated[int | None, _count("The model's window, in tokens.", 1)] = None
    effort: Annotated[Effort | None, _option("How hard the model thinks.")] = None
    dir: Annotated[Path | None, _option("The workspace. By default, the current folder.")] = None
    db: Db = None
    agent: Annotated[str | None, _option("Act as this declared agent.", metavar="NAME")] = None
    max_steps: Annotated[int | None, _count("Model calls a run: 500, or 0 for any.", 0)] = None
    allow: Annotated[list[str] | None, _rule("Allow `bash`, or `bash:git *`.")] = None
    ask: Annotated[list[str] | None, _rule("Ask first.")] = None
    deny: Annotated[list[str] | None, _rule("Never allow.")] = None
    on_ask: Annotated[
        Literal["prompt", "pause", "deny"] | None,
        _option("When a call needs approval. By default prompt on a terminal, else deny."),
    ] = None
    budget_tokens: Annotated[int | None, _count("A token budget, subagents included.", 1)] = None
    budget_usd: Annotated[float | None, _option("A budget in US dollars.", min=0)] = None
    timeout: Annotated[
        float | None, _option("Seconds that a model's reply may make no progress.", min=0.001)
    ] = None
    fallback: Annotated[
        list[str] | None, _option("A model to try if that fails.", metavar="MODEL")
    ] = None
    trust: Annotated[
        bool,
        _option("Let the workspace's files run hooks and servers, and allow calls.", "--trust"),
    ] = False
    ignore_unobeyed: Annotated[
        bool, _option("Go on without the guards that cannot be obeyed.", "--ignore-unobeyed")
    ] = False
    sandbox: Annotated[
        bool | None,
        _option("Confine commands, which then need no approval.", "--sandbox/--no-sandbox"),
    ] = None
    sandbox_network: Annotated[
        bool | None, _option("The sandbox, but with the network.", "--sandbox-network")
    ] = None
    plan: Annotated[bool | None, _option("Plan mode: look, and change nothing.", "--plan")] = None
    code: Annotated[bool | None, _option("Let the model call tools from code.", "--code")] = None
    rules: tuple[Rule, ...] = ()  # No flag: the three kinds above, in the order that they act.
    forbidden: str | None = None  # No flag: the label of a slash command's run that is resumed.
    ambient: frozenset[str] = frozenset()  # No flag: the options whose value no flag gave.


# As flags, these beat `--agent`.
OVERRIDES = frozenset({"model", "context_window", "effort", "max_steps"})


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `options` parameter with the flags of `Options`."""
    flags = [field for field in attrs.fields(Options) if get_origin(field.type) is Annotated]
    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)

    @functools.wraps(command)
    def wrapped(*, _context: typer.Context, **values: Any) -> None:
        options = Options(**{flag.name: values.pop(flag.name) for flag in flags})
        arguments = (_context.obj or {}).get("arguments", ())
        source = getattr(_context.get_parameter_source("model"), "name", "")
        ambient = frozenset(["model"] if source == "ENVIRONMENT" else [])
        options = evolve(options, rules=_rules(options, arguments), ambient=ambient)
        command(options=options, **values)

    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [
        *(p.replace(kind=p.KEYWORD_ONLY) for p in own if p.name != "options"),
        *(keyword(flag.name, default=flag.default, annotation=flag.type) for flag in flags),
        keyword("_context", annotation=typer.Context),
    ]
    vars(wrapped)["__signature__"] = inspect.Signature(parameters)
    wrapped.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapped


def _rules(options: Options, arguments: Sequence[str]) -> tuple[Rule, ...]:
    """The rule flags, whose order among each other only the raw arguments show."""
    words = [part for w in arguments for part in (w.split("=", 1) if w[:2] == "--" else [w])]
    places = {pair: at for at, pair in enumerate(pairwise(words))}
    given = [(action, text) for action in _ACTIONS for text in getattr(options, action) or ()]
    given.sort(key=lambda flag: places.get((f"--{flag[0]}", flag[1]), 0))
    try:
        return merged((), [rule for action, text in given for rule in parse_rule(text, action)])
    except ValueError as error:
        stop(error)


def merged(earlier: Sequence[Rule], later: Sequence[Rule]) -> tuple[Rule, ...]:
    """The stricter rule wins, unless a later one carves a narrower exception out of it."""
    rules = list(earlier)
    for rule in later:
        weight = _ACTIONS.index(rule.action)
        stricter = (
            at
            for at, other in enumerate(rules)
            if _ACTIONS.index(other.action) > weight and not is_narrower(rule, other)
        )
        covering = [at + 1 for at, other in enumerate(rules) if is_narrower(rule, other)]
        rules.insert(max([next(stricter, len(rules)), *covering]), rule)
    return tuple(rules)


def database(db: str | None) -> str:
    if db is not None and not db.strip():
        stop("--db is empty: give a file or a postgresql:// URL")
    if db and "://" in db and not db.startswith(("postgresql://", "postgres://")):
        stop(f"--db takes a file or a postgresql:// URL, not {db.partition('://')[0]}://")
    if db:
        return db
    folder = data_folder()
    if not os.path.isdir(folder) and not os.access(
        next(filter(os.path.exists, folder.parents)), os.W_OK
    ):
        stop(f"there is no home folder to keep sessions in ({folder}): give --db, or set HOME")
    return str(folder / "sessions.db")


def workspace(folder: Path | None) -> Path:
    folder = Path(os.path.expanduser(folder or "."))
    if not os.path.isdir(folder):
        stop(f"{folder} is not a folder: name one that exists as the workspace")
    return folder.resolve()


def chosen_session(session: str | None, latest: bool, options: Options) -> str | None:
    """The session that `--session` or `--continue` names. Exits if they cannot."""
    if session is not None and latest:
        stop("give only one of --session and --continue")
    if session is not None and (problem := id_problem(session)):
        stop(f"--session: {problem}")
    if not latest:
        return session
    folder = workspace(options.dir)
    found = value_of(run_sync(service(Store).sessions(), defaults(db=database(options.db))))
    here = [info for info in found if info.workspace == str(folder) and not info.owner]
    if not here:
        stop(f"--continue: there is no session for {folder} yet")
    return max(here, key=lambda info: info.updated).id


def look_up(session: str, db: str | None) -> Result[View, StoreError]:
    return run_sync(service(Sessions).view(session), defaults(db=database(db)))


def remembered(options: Options, view: View, *, same_run: bool) -> Options:
    """Fill in what the session's last run was given. Only the same run keeps what was allowed."""
    profile, kept = view.profile, view.profile.labels
    # A session must not move to another server unless a flag says so.
    if "model" in options.ambient and profile.model:
        options = evolve(options, model=None, ambient=frozenset())
    if options.agent not in (None, kept.get("agent")):  # Its file beats what is only remembered.
        unset = {key for key in OVERRIDES if getattr(options, key) is None}
        options = evolve(options, ambient=options.ambient | unset)
    model = user_config().aliases.get(options.model or "", options.model or profile.model)
    stored: dict[str, Any] = {
        "model": model or None,
        "dir": Path(kept.get("dir", view.info.workspace)),
        "agent": kept.get("agent"),
        "effort": profile.effort,
        "code": "run_code" in profile.pool or None,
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
