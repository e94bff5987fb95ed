"""From the options, and the files of a workspace and its user, to an agent and its interpreter."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from itertools import islice, takewhile
from pathlib import Path
from typing import Self

from attrs import evolve, frozen

from effectagent import Agent, defaults, domain, layers
from effectagent.backends.agent_files import Loaded, every_agent
from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.backends.local.config import load_config
from effectagent.backends.local.text import Finding, Findings
from effectagent.backends.mcp import load_mcp_config, mcp_servers
from effectagent.backends.mcp.servers import Server
from effectagent.backends.providers import model_problem, providers
from effectagent.backends.providers.catalog import split
from effectagent.backends.rules.builtin import MUTATING, PLAN
from effectagent.coding.cli.options import MODEL, OVERRIDES, Options, database, merged, workspace
from effectagent.coding.cli.output import stop, warn
from effectagent.coding.settings.layer import obeying, read_guards
from effectagent.coding.settings.source import Guards
from effectagent.coding.settings.trust import agreements, is_trusted, read_allowed, trust
from effectagent.domain import Access, AgentSpec, ModelError, Rule, ToolCall, UserMessage, View
from effectagent.features.subagents import roster
from effectagent.kernel import Do, Interpreter, Layer, around, catch, service
from effectagent.layers import checkpoints
from effectagent.services import Files, Model, Sessions, SystemPrompt, ToolContext, Tools

MAX_MENTIONS = 50  # Files that one message has read.
_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,500})"|([^\s"]{1,500}))')
_SHOWN_WARNINGS = 5  # Of agent files, which people download by the hundred.
MODES = {  # Each with its name and what it does. The ids are Claude Code's.
    "default": ("Default mode", "edits and commands ask first, unless a rule allows them"),
    "acceptEdits": ("Accepting edits", "files in the workspace are changed without asking"),
    "plan": ("Plan mode", "no file is edited, and every command asks first"),
}
_PLANNING = (
    "You are in plan mode. Look into the task, but change nothing, not with a command either. "
    "Answer with a plan, which the user will read before letting you carry it out."
)


@frozen
class Found:
    loaded: Loaded
    guards: Guards
    servers: dict[str, Server]
    findings: Findings


def read_project(folder: Path, *, agree: bool, lenient: bool = False) -> Found:
    """With `agree`, the user first trusts the files as they are now."""
    if agree:
        trust(folder).alt(stop)
    trusted, findings = is_trusted(folder), Findings()
    guards = read_guards(folder, agreements(folder), findings)
    guards.granted += read_allowed(folder, findings)
    servers, warnings = load_mcp_config(folder, trusted=trusted)
    findings.found += (Finding("warning", *each.partition(": ")[::2]) for each in warnings)
    servers = {name: each for name, each in servers.items() if name not in guards.servers_off}
    return Found(every_agent(folder, trusted, findings, lenient=lenient), guards, servers, findings)


def check_obeyed(*refusals: str) -> None:
    if any(refusals):
        stop(f"{'; '.join(refusals)}. Mend that, or pass --ignore-unobeyed to go on without it.")


@frozen
class Setup:
    agent: Agent
    interpreter: Interpreter
    folder: Path
    options: Options
    first_model: str  # The one that `--base-url` and `--context-window` are for.
    urls: Mapping[str, str]  # By provider, so that no other's key is sent to a base URL.

    def with_model(self, name: str) -> Self:
        agent, options, model = self.agent, self.options, self.agent.aliases.get(name, name)
        if problem := model_problem(model, self.urls.get(split(model)[0])):
            stop(problem)
        if split(model)[0] != split(self.first_model)[0]:
            options = evolve(options, base_url=None)
        role = agent.role and evolve(agent.role, models=(), context_window=None)
        window = options.context_window if model == self.first_model else None
        labels = options.labels(model, self.folder)
        agent = evolve(agent, model=model, context_window=window, role=role, labels=labels)
        return evolve(self, agent=agent)


def build(
    options: Options, *, needs_model: bool = True, servers: Mapping[str, Server] | None = None
) -> Setup:
    """The environment and config.toml give what no flag does. `servers` join the project's own."""
    folder, config = workspace(options.dir), load_config().alt(stop).unwrap()
    if not options.model and (usual := os.environ.get(MODEL) or config.model):
        options = evolve(options, model=usual, ambient=options.ambient | {"model"})
    if config.sandbox and options.sandbox is None:
        options = evolve(options, sandbox=True)
    found = read_project(folder, agree=bool(options.trust), lenient=bool(options.ignore_unobeyed))
    findings, loaded, aliases = found.findings, found.loaded, config.aliases
    boxes = _sandbox(options, found)
    if not options.ignore_unobeyed:
        check_obeyed(*findings.refusals)
    role = None if options.agent is None else _role(options, loaded.agents)
    extra = ("run_code",) if options.code else ()
    if role and role.tools is not None:
        role = evolve(role, tools=(*role.tools, *extra))

    names = [options.model] if options.model else role.models if role else ()
    models = [aliases.get(name, name) for name in names]
    model = next((m for m in models if "/" in m), options.model or "")
    spares = [aliases.get(name, name) for name in options.fallback or ()]
    url, served = options.base_url, model
    if config.base_url and not url:
        url, served = config.base_url, aliases.get(config.model or "", config.model or model)
    urls = {} if url is None else {split(served)[0]: url}
    for each in (model, *spares) if needs_model else ():
        if problem := model_problem(each, own := urls.get(split(each)[0])):
            apart = " (the base URL is for one provider alone)" * bool(urls and own is None)
            stop(problem if each == model else f"--fallback: {problem}{apart}")

    for warning in (*findings.refusals, *findings.warnings, *loaded.warnings[:_SHOWN_WARNINGS]):
        warn(str(warning))
    if len(loaded.warnings) > _SHOWN_WARNINGS:
        warn("there are more: `effectagent agents` lists them all")

    added = [
        providers(base_url=url, base_url_for=served or None, timeout=options.timeout),
        mcp_servers({**found.servers, **(servers or {})}),
        _asking_for_mcp,
        obeying(found.guards, folder, bool(options.ignore_unobeyed)),
        *boxes,
        checkpoints(),  # After the hooks, so that a checkpoint covers what they change too.
        _planning,
        _reading_mentions,
    ]
    added += [layers.fallback(*spares)] if spares else []
    if options.given("budget_tokens", "budget_usd"):
        added.append(layers.budget(tokens=options.budget_tokens, dollars=options.budget_usd))
    rules = [rule for text, action in config.rules for rule in parse_rule(text, action)]
    agent = Agent(
        model,
        tools=["*", *extra],
        subagents=loaded.agents,
        permissions=merged(merged((), rules), options.rules) if rules else options.rules,
        max_steps=options.max_steps,
        context_window=options.context_window,
        effort=options.effort,
        aliases=aliases,
        role=role,
        labels=options.labels(model, folder),
    )
    interpreter = defaults(workspace=folder, db=database(options.db)).add(*added)
    agent = in_mode(agent, "plan" if options.plan else "default")
    return Setup(agent, interpreter, folder, options, model, urls)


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
    return [layers.sandbox(network=bool(options.sandbox_network))] if chosen else []


def _role(options: Options, declared: Sequence[AgentSpec]) -> AgentSpec:
    if (role := roster(declared).get(options.agent or "")) is None:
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


@around(Tools.needs)
async def _asking_for_mcp(inner: Tools, call: ToolCall, context: ToolContext) -> Sequence[Access]:
    """The user did not choose these tools one by one, so those that may change things ask."""
    found = await inner.needs(call, context)
    return [evolve(each, default="ask") if each.family == MUTATING else each for each in found]


@around(SystemPrompt.build)
async def _planning(
    inner: SystemPrompt, view: View, tools: Sequence[domain.ToolSpec], window: int
) -> dict[str, str]:
    more = {"mode": _PLANNING} if "plan" in view.profile.labels else {}
    return await inner.build(view, tools, window) | more


@around(Model.complete)
def _reading_mentions(inner: Model, request: domain.ModelRequest) -> Do[domain.Reply, ModelError]:
    """Open the reply to `@file` with a call of `read`, so that rules, hooks and limits all hold."""
    fresh = takewhile(lambda message: isinstance(message, UserMessage), reversed(request.messages))
    mentioned = any("@" in message.text for message in fresh) and not request.source.depth
    if mentioned and request.purpose == "turn" and request.allow_calls:
        looking = service(Sessions).view(request.source.session)
        view = yield from looking.alt(lambda error: ModelError(str(error)))
        paths = (yield from _mentions(view)) if "read" in view.briefing.by_name else []
        calls = [
            ToolCall(f"read_{view.replies}_{n}", "read", json.dumps({"path": path}))
            for n, path in enumerate(paths[:MAX_MENTIONS])
        ]
        if calls:
            return domain.Reply(domain.AssistantMessage("", tuple(calls)))
    return (yield from inner.complete(request))


def _mentions(view: View) -> Do[list[str]]:
    """The files that the user has named since the model last spoke."""
    fresh = takewhile(lambda item: isinstance(item.message, UserMessage), reversed(view.history))
    text = "\n".join(item.message.text for item in [*fresh][::-1] if item.id in view.requests)
    names = (quoted or bare.rstrip(".,;:!?)'") for quoted, bare in _MENTION.findall(text))
    found = []
    for name in islice(filter(None, dict.fromkeys(names)), 20 * MAX_MENTIONS):
        at = yield from catch(domain.ToolError)(service(Files).locate(name))
        if not isinstance(at, domain.ToolError) and at.kind in ("file", "folder"):
            found.append(name)
    return found
