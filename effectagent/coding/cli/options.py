"""The options that commands share, and what a session remembers of them."""

import functools
import inspect
import json
import os
import shlex
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
import typer
from attrs import evolve, frozen
from returns.result import Result

from effectagent import defaults, run_sync
from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.config import data_folder, load_config
from effectagent.backends.providers.catalog import split
from effectagent.backends.rules.builtin import is_narrower
from effectagent.coding.cli.output import stop, value_of
from effectagent.coding.settings.layer import FORBIDDEN
from effectagent.domain import Effort, Rule, StoreError, View
from effectagent.kernel import service
from effectagent.rules import clean, id_problem
from effectagent.services import Sessions, Store

_ACTIONS: tuple[Literal["allow", "ask", "deny"], ...] = ("allow", "ask", "deny")
FLAG_RULES = "effectagent.rules"  # A label, named so that no program's own is taken for it.
MODEL = "EFFECTAGENT_MODEL"
_SANDBOXED = {True: "on", False: "off", None: None}
OVERRIDES = {"model", "context_window", "effort", "max_steps"}  # As flags, they beat `--agent`.
T = TypeVar("T", bound="Options")


def option(usage: str, help: str, default: Any = None, **more: Any) -> Any:
    """The default of a parameter or a field, which makes it an option such as `--turn N`."""
    name, _, value = usage.partition(" ")
    counts: dict[str, Any] = {"min": 1, "max": 2**31 - 1} if value == "N" else {}
    return typer.Option(default, name, help=help, metavar=value or None, **counts | more)


def flags(_: type, fields: list[Any]) -> list[Any]:
    """For attrs: a field keeps its `option` aside for `with_flags`, and takes its default."""
    return [
        each.evolve(default=each.default.default, metadata={"option": each.default})
        if isinstance(each.default, typer.models.OptionInfo)
        else each
        for each in fields
    ]


DB = option("--db PATH", "A SQLite file or a postgresql:// URL.", envvar="EFFECTAGENT_DB")
DIR = option("--dir PATH", "The workspace. By default, the current folder.")
JSON = option("--json", "Print JSON.", False)
TRUST = option("--trust", "Let the workspace's files run hooks and servers, and allow calls.")
SESSION = option("--session ID", "Start this session, or go on with it.")
CONTINUE = option("--continue", "Go on with the workspace's latest session.")


@frozen(field_transformer=flags)
class Options:
    model: str | None = option("--model PROVIDER/NAME", f"Or set {MODEL}.")
    base_url: str | None = option("--base-url URL", "Where the model is served.")
    context_window: int | None = option("--context-window N", "The model's window, in tokens.")
    effort: Effort | None = option("--effort", "How hard the model thinks.")
    dir: Path | None = DIR
    db: str | None = DB
    agent: str | None = option("--agent NAME", "Act as this declared agent.")
    max_steps: int | None = option("--max-steps N", "Model calls a run: 500, or 0 for any.", min=0)
    allow: list[str] | None = option("--allow RULE", "Allow `bash`, or `bash:git *`. Repeatable.")
    ask: list[str] | None = option("--ask RULE", "Ask first. Repeatable.")
    deny: list[str] | None = option("--deny RULE", "Never allow. Repeatable.")
    on_ask: Literal["prompt", "pause", "deny"] | None = option(
        "--on-ask", "When a call needs approval. By default prompt on a terminal, else deny."
    )
    budget_tokens: int | None = option("--budget-tokens N", "A token budget, subagents included.")
    budget_usd: float | None = option("--budget-usd USD", "A budget in US dollars.", min=0)
    timeout: float | None = option("--timeout SECONDS", "How long a reply may stall.", min=0.001)
    fallback: list[str] | None = option("--fallback MODEL", "A model to try if that fails.")
    trust: bool | None = TRUST
    ignore_unobeyed: bool | None = option(
        "--ignore-unobeyed", "Go on without the guards that cannot be obeyed."
    )
    sandbox: bool | None = option("--sandbox/--no-sandbox", "Confine commands, in place of asking.")
    sandbox_network: bool | None = option("--sandbox-network", "The sandbox, but with the network.")
    plan: bool | None = option("--plan", "Plan mode: look, and change nothing.")
    code: bool | None = option("--code", "Let the model call tools from code.")
    rules: tuple[Rule, ...] = ()  # The three kinds above, in the order that they act.
    forbidden: str | None = None  # The label of a slash command's run that is resumed.
    ambient: frozenset[str] = frozenset()  # The options whose value no flag gave.

    def given(self, *names: str) -> list[str]:
        """Those of these options that are set, as their flags are spelt."""
        return [f"--{n.replace('_', '-')}" for n in names if getattr(self, n) not in (None, [])]

    def labels(self, model: str, folder: Path) -> dict[str, str]:
        """What `remembered` needs and the log does not hold anyway, unless it may be secret."""
        secret = bool(set("@?") & set(self.base_url or ""))
        kept = {
            "dir": folder,
            "provider": split(model)[0],
            "base_url": None if secret else self.base_url,
            "base_url_withheld": secret or None,
            "agent": self.agent,
            "on_ask": None if self.on_ask == "prompt" else self.on_ask,  # It is the default.
            "sandbox": "network" if self.sandbox_network else _SANDBOXED[self.sandbox],
            "ignore_unobeyed": self.ignore_unobeyed or None,
            FORBIDDEN: self.forbidden,
            "budget_tokens": self.budget_tokens,
            "budget_usd": self.budget_usd,
            # Rules from files are read afresh for each run, so only those of the flags are kept.
            FLAG_RULES: json.dumps([attrs.astuple(rule) for rule in self.rules]),
        }
        return {key: clean(str(value)) for key, value in kept.items() if value is not None}


def with_flags(command: Callable[..., Any], arguments: Sequence[str]) -> Callable[..., Any]:
    """For typer: a parameter of a class such as `Options` stands for the options in that class."""
    own = dict(inspect.signature(command, eval_str=True).parameters)
    if not (name := next((name for name in own if attrs.has(own[name].annotation)), None)):
        return command
    kind = attrs.resolve_types(own.pop(name).annotation)
    fields = [each for each in attrs.fields(kind) if each.metadata]

    @functools.wraps(command)
    def wrapped(**values: Any) -> Any:
        given = kind(**{each.name: values.pop(each.name) for each in fields})
        if isinstance(given, Options):
            given = evolve(given, rules=_rules(given, arguments))
        return command(**values, **{name: given})

    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    added = [keyword(f.name, default=f.metadata["option"], annotation=f.type) for f in fields]
    vars(wrapped)["__signature__"] = inspect.Signature([*own.values(), *added])
    wrapped.__annotations__ = {}  # Or they would win over those of the signature.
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


def db_flag(db: str) -> str:
    """For a command that we suggest. A URL may hold a password."""
    return f"--db {'URL' if '://' in db else shlex.quote(db)}"


def workspace(folder: Path | None) -> Path:
    folder = Path(os.path.expanduser(folder or "."))
    if not os.path.isdir(folder):
        stop(f"{folder} is not a folder: name one that exists as the workspace")
    return folder.resolve()


def chosen_session(session: str | None, latest: bool, options: Options) -> str | None:
    """The session that `--session` or `--continue` names."""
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


def remembered(options: T, view: View, *, same_run: bool) -> T:
    """Fill in what the session's last run was given. Only the same run keeps what was allowed."""
    profile, kept = view.profile, view.profile.labels
    if options.agent not in (None, kept.get("agent")):  # Its file beats what is only remembered.
        unset = {key for key in OVERRIDES if getattr(options, key) is None}
        options = evolve(options, ambient=options.ambient | unset)
    aliases = load_config().alt(stop).unwrap().aliases
    model = aliases.get(options.model or "", options.model or profile.model)
    stored: dict[str, Any] = {
        "model": model or None,
        "dir": Path(kept.get("dir", view.info.workspace)),
        "effort": profile.effort,
        "code": "run_code" in profile.pool or None,
    }
    readers = {"agent": str, "on_ask": str, "budget_tokens": int, "budget_usd": float}
    stored |= {key: read(kept[key]) for key, read in readers.items() if key in kept}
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
        stored |= {"forbidden": kept.get(FORBIDDEN), "ignore_unobeyed": "ignore_unobeyed" in kept}
    # Those of the flags, without those of any file. A program's session has no flags.
    flagged = kept.get(FLAG_RULES)
    earlier = profile.rules[0] if flagged is None else [Rule(*f) for f in json.loads(flagged)]
    restated = {(rule.tool, rule.pattern) for rule in options.rules}
    earlier = [rule for rule in earlier if (rule.tool, rule.pattern) not in restated]
    rules = merged([r for r in earlier if same_run or r.action != "allow"], options.rules)
    missing = {key: value for key, value in stored.items() if getattr(options, key) is None}
    return evolve(options, rules=rules, **missing)
