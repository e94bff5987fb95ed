"""From the options that commands share to an agent and its interpreter."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import attrs
import typer
from attrs import evolve, frozen
from typer import Option

from effectagent import Agent
from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.config import Config, data_folder
from effectagent.backends.mcp import mcp_servers
from effectagent.backends.mcp.servers import Server
from effectagent.backends.providers import model_problem, providers
from effectagent.backends.providers.catalog import split
from effectagent.backends.rules.builtin import PLAN, is_narrower
from effectagent.coding.cli.commands import reading_mentions
from effectagent.coding.cli.output import note, stop
from effectagent.coding.cli.project import (
    Found,
    asking_for_mcp,
    check_obeyed,
    read_project,
    user_config,
)
from effectagent.coding.settings.layer import FORBIDDEN, obeying
from effectagent.domain import AgentSpec, Effort, Rule, StoreError, ToolSpec, View
from effectagent.features.subagents.roster import roster
from effectagent.kernel import Effect, Interpreter, Layer, around
from effectagent.layers import budget, checkpoints, fallback
from effectagent.presets import defaults
from effectagent.rules import clean
from effectagent.services import SystemPrompt

_ACTIONS: tuple[Literal["allow", "ask", "deny"], ...] = ("allow", "ask", "deny")
FLAG_RULES = "effectagent.rules"  # A label, named so that no program's own is taken for it.
_SANDBOXED = {True: "on", False: "off", None: None}
MODES = {  # Each with its name and what it does. The ids are Claude Code's.
    "default": ("Default mode", "edits and commands ask first, unless a rule allows them"),
    "acceptEdits": ("Accepting edits", "files in the workspace are changed without asking"),
    "plan": ("Plan mode", "no file is edited, and every command asks first"),
}
_PLANNING = (
    "You are in plan mode. Look into the task, but change nothing, not with a command either. "
    "Answer with a plan, which the user will read before letting you carry it out."
)

Db = Annotated[
    str | None,
    Option("--db", envvar="EFFECTAGENT_DB", help="A SQLite file or a postgresql:// URL."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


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


def model_aliases() -> Mapping[str, str]:
    return user_config().aliases


def _defaulted(options: Options, config: Config) -> Options:
    """config.toml gives what no flag does. Its rules stand before those of the flags."""
    rules = [rule for text, action in config.rules for rule in parse_rule(text, action)]
    options = evolve(options, rules=merged(merged((), rules), options.rules)) if rules else options
    if config.model and not options.model:
        options = evolve(options, model=config.model, ambient=options.ambient | {"model"})
    return evolve(options, sandbox=True) if config.sandbox and options.sandbox is None else options


@frozen
class Address:
    """A base URL. It is for one provider, so that no other's key is sent there."""

    url: str | None
    model: str  # Any of that provider's.

    def of(self, model: str) -> str | None:
        return self.url if split(model)[0] == split(self.model)[0] else None


@frozen
class Setup:
    agent: Agent
    interpreter: Interpreter
    folder: Path
    first_model: str  # The one that `--base-url` and `--context-window` are for.
    address: Address


def build(
    options: Options, *, needs_model: bool = True, servers: Mapping[str, Server] | None = None
) -> Setup:
    """Exits with a usage error if the options cannot work. `servers` join the project's own."""
    folder = workspace(options.dir)
    config = user_config()
    # Rules from files are read afresh for each run, so only those of the flags are remembered.
    flagged = {FLAG_RULES: json.dumps([attrs.astuple(rule) for rule in options.rules])}
    options, aliases = _defaulted(options, config), config.aliases
    found = read_project(folder, agree=options.trust, lenient=options.ignore_unobeyed)
    boxes = _sandbox(options, found)
    if not options.ignore_unobeyed:
        check_obeyed(*found.findings.refusals)
    loaded = found.loaded
    role = None if options.agent is None else _role(options, loaded.agents)

    names = [options.model] if options.model else role.models if role else ()
    models = [aliases.get(name, name) for name in names]
    model = next((m for m in models if "/" in m), options.model or "")
    spares = [aliases.get(name, name) for name in options.fallback or ()]
    address = Address(options.base_url, model)
    if config.base_url and not options.base_url:
        address = Address(config.base_url, aliases.get(config.model or "", config.model or model))
    if needs_model:
        _check_models(model, spares, address)

    for warning in found.warnings():
        note(f"warning: {warning}")

    interpreter = defaults(workspace=folder, db=database(options.db)).add(
        providers(
            base_url=address.url, base_url_for=address.model or None, timeout=options.timeout
        ),
        mcp_servers({**found.servers, **(servers or {})}),
        asking_for_mcp,
        obeying(found.guards, folder),
    )
    # After the hooks, so that a checkpoint covers what they change too.
    interpreter = interpreter.add(*boxes, checkpoints(), _planning, reading_mentions)
    if spares:
        interpreter = interpreter.add(fallback(*spares))
    if options.budget_tokens is not None or options.budget_usd is not None:
        interpreter = interpreter.add(
            budget(tokens=options.budget_tokens, dollars=options.budget_usd)
        )
    agent = Agent(
        model,
        tools=["*"],
        subagents=loaded.agents,
        permissions=options.rules,
        max_steps=options.max_steps,
        context_window=options.context_window,
        effort=options.effort,
        aliases=aliases,
        role=role,
        labels=_labels(options, model, folder) | flagged,
    )
    return Setup(
        in_mode(agent, "plan") if options.plan else agent, interpreter, folder, model, address
    )


def with_model(setup: Setup, options: Options, name: str) -> Setup | str:
    """The same set-up with another model, or why there is none."""
    agent, model = setup.agent, setup.agent.aliases.get(name, name)
    if split(model)[0] != split(setup.first_model)[0]:
        options = evolve(options, base_url=None)
    if problem := model_problem(model, setup.address.of(model)):
        return problem
    role = agent.role and evolve(agent.role, models=(), context_window=None)
    where = ("provider", "base_url", "base_url_withheld")
    labels = {key: text for key, text in agent.labels.items() if key not in where}
    labels |= {k: v for k, v in _labels(options, model, setup.folder).items() if k in where}
    window = options.context_window if model == setup.first_model else None
    agent = evolve(agent, model=model, context_window=window, role=role, labels=labels)
    return evolve(setup, agent=agent)


def in_mode(agent: Agent, mode: str) -> Agent:
    if mode == "acceptEdits":  # First, so that every rule of the user's wins over it.
        return evolve(agent, permissions=(Rule("edit", "*", "allow"), *agent.permissions))
    if mode != "plan":
        return agent
    role = agent.role or AgentSpec(agent.name)  # A role's rules can only narrow the others.
    rules = [Rule("bash", "*", "ask")]
    for rule in role.permissions:  # Its own come later and win, but no longer allow a command.
        opens = rule.action == "allow" and fnmatch("bash", rule.tool.lower())
        rules += [rule, Rule("bash", rule.pattern, "ask")] if opens else [rule]
    role = evolve(role, permissions=(*rules, *PLAN))
    return evolve(agent, role=role, labels={**agent.labels, "plan": "on"})


@around(SystemPrompt.build)
def _planning(
    inner: SystemPrompt, view: View, tools: Sequence[ToolSpec], window: int
) -> Effect[dict[str, str], StoreError]:
    more = {"mode": _PLANNING} if "plan" in view.profile.labels else {}
    return inner.build(view, tools, window).map(lambda parts: parts | more)


def _sandbox(options: Options, found: Found) -> list[Layer]:
    if options.sandbox is False and options.sandbox_network:
        stop("give only one of --no-sandbox and --sandbox-network")
    guards, chosen = found.guards, options.sandbox_network or options.sandbox
    if chosen is None and guards.wants_sandbox:
        from effectagent.coding.sandbox.box import missing

        if problem := missing():
            found.findings.refuse(guards.wants_sandbox[0], f"it asks for the sandbox: {problem}")
        chosen = not problem
    else:
        guards.sandbox_asks = False
        for path in () if chosen else guards.wants_sandbox:
            found.findings.warn(path, "it asks for the sandbox, which --no-sandbox leaves out")
    if not chosen:
        return []
    from effectagent.layers import sandbox

    return [sandbox(network=bool(options.sandbox_network))]


def _check_models(model: str, spares: Sequence[str], address: Address) -> None:
    if problem := model_problem(model, address.of(model)):
        stop(problem)
    for spare in spares:
        if problem := model_problem(spare, address.of(spare)):
            apart = address.url is not None and address.of(spare) is None
            stop(f"--fallback: {problem}{' (the base URL is for one provider alone)' * apart}")


def _labels(options: Options, model: str, folder: Path) -> dict[str, str]:
    """What `resume` needs that the log does not hold anyway, unless it may be a secret."""
    secret = bool(set("@?") & set(options.base_url or ""))
    kept = {
        "dir": folder,
        "provider": split(model)[0],
        "base_url": None if secret else options.base_url,
        "base_url_withheld": secret or None,
        "agent": options.agent,
        "on_ask": None if options.on_ask == "prompt" else options.on_ask,  # A terminal's default.
        "sandbox": "network" if options.sandbox_network else _SANDBOXED[options.sandbox],
        "ignore_unobeyed": options.ignore_unobeyed or None,
        FORBIDDEN: options.forbidden,
        "budget_tokens": options.budget_tokens,
        "budget_usd": options.budget_usd,
    }
    return {key: clean(str(value)) for key, value in kept.items() if value is not None}


def _role(options: Options, declared: Sequence[AgentSpec]) -> AgentSpec:
    known = roster(declared)
    role = known.get(options.agent or "")
    if role is None:
        stop(f"no agent is named {options.agent!r}: `effectagent agents` lists them")
    check_obeyed(role.refusal)
    if role.url:
        stop(f"{role.name} is remote, so it can only be a subagent: use --subtask")
    if role.mode == "subagent" and role.path:
        stop(f"{role.name} has mode: subagent, so it cannot lead a run: use --subtask")
    given = {key: getattr(options, key) for key in OVERRIDES - options.ambient}
    if (model := given.pop("model", None)) and role.models and model not in role.models[:1]:
        role = evolve(role, models=(), context_window=None)  # The window was that model's.
    return evolve(role, **{key: value for key, value in given.items() if value is not None})
