"""From the options to an agent and its interpreter."""

import json
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path

import attrs
from attrs import evolve, frozen

from effectagent import Agent
from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.config import Config
from effectagent.backends.mcp import mcp_servers
from effectagent.backends.mcp.servers import Server
from effectagent.backends.providers import model_problem, providers
from effectagent.backends.providers.catalog import split
from effectagent.backends.rules.builtin import PLAN
from effectagent.coding.cli.commands import reading_mentions
from effectagent.coding.cli.options import (
    FLAG_RULES,
    OVERRIDES,
    Options,
    database,
    merged,
    workspace,
)
from effectagent.coding.cli.output import note, stop
from effectagent.coding.cli.project import (
    Found,
    asking_for_mcp,
    check_obeyed,
    read_project,
    user_config,
)
from effectagent.coding.settings.layer import FORBIDDEN, obeying
from effectagent.domain import AgentSpec, Rule, StoreError, ToolSpec, View
from effectagent.features.subagents.roster import roster
from effectagent.kernel import Effect, Interpreter, Layer, around
from effectagent.layers import budget, checkpoints, fallback
from effectagent.presets import defaults
from effectagent.rules import clean
from effectagent.services import SystemPrompt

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
    extra = ("run_code",) if options.code else ()
    if role and role.tools is not None:
        role = evolve(role, tools=(*role.tools, *extra))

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
        tools=["*", *extra],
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
