"""What each product's way of limiting an agent comes to, as the real rules judge it."""

from types import SimpleNamespace

import pytest

from effectagent import run_pure
from effectagent.backends.agent_files import load_agents
from effectagent.backends.rules.builtin import access_to
from effectagent.domain import Access, Profile, Rule, ToolSpec
from effectagent.features.profiles import resolve
from effectagent.kernel import service
from effectagent.rules import verdict
from effectagent.services import Catalog, Tool, Tools
from effectagent.testing import ScriptedModel, doubles
from effectagent.tool_names import BUILTIN, builtin
from tests.project.support import put

OURS = "read write edit glob grep bash todo skill mcp__db__get_row mcp__web_x__go weigh"
CALLER = Profile(tools=("*",), pool=("*",), rules=((Rule("*", "*", "allow"),),))


@pytest.fixture
def load(tmp_path):
    def load(header):
        loaded = load_agents(put(tmp_path / "a.md", f"---\ndescription: x\n{header}\n---\nGo."))
        return resolve(loaded.agents[0], CALLER, None, child=True), loaded.warnings

    return load


def offered(profile):
    specs = (builtin(n).spec if n in BUILTIN else ToolSpec(n, "", {}) for n in OURS.split())
    tools = {spec.name: Tool(spec, None) for spec in specs}
    catalog = SimpleNamespace(tools=lambda: tools, agents=tuple, aliases=dict)
    world = doubles(ScriptedModel()).provide(Catalog, catalog)
    given = run_pure(service(Tools).offer(profile), world).unwrap()
    return " ".join(spec.name for spec in given)


def without(*names):
    return " ".join(name for name in OURS.split() if name not in names)


@pytest.mark.parametrize(
    ("header", "tools"),
    [
        ("tools: Read, MultiEdit, LS, TodoWrite, WebFetch, NotebookEdit", "read edit glob todo"),
        ("tools: Read Grep Bash(git log:*)", "read grep bash"),
        ("tools:\n  - Read\n  - mcp__db__get_row\n  - weigh", "read mcp__db__get_row weigh"),
        ("tools: mcp__db, mcp__web.x__*", "mcp__db__get_row mcp__web_x__go"),
        ("tools: [read_file, grep_files, glob_files, execute]", "read glob grep bash"),
        ("tools: [search/codebase, edit/editFiles, read/problems]", "read write edit glob grep"),
        ("tools: [execute/runInTerminal, web/fetch, vscode/runCommand]", "bash"),
        ("tools: ['db/*', web.x/go, other/read]", "mcp__db__get_row mcp__web_x__go"),
        ("tools: [execute/getTerminalOutput, githubRepo]", ""),
        ("allowed-tools: Read", "read"),
        ("tools: []", ""),
        ("tools: none", ""),
        ("tools:", OURS),
        ("tools: *", OURS),
        ("tools: ['*']", OURS),
        ("tools: All tools", OURS),
        ("tools: {read: true, bash: false, webfetch: false}", without("bash")),
        ("tools: {edit: true, patch: false, todoread: false, list: false}", OURS),
        ("tools: {'db_*': false, web_x_go: no}", without("mcp__db__get_row", "mcp__web_x__go")),
        ("tools: {'*': false, grep: true, db_get_row: true}", "grep mcp__db__get_row"),
        ("disallowedTools: Write, NotebookEdit, mcp__db", without("write", "mcp__db__get_row")),
        ("tools: Read, Bash\ndisallowedTools: [Bash]", "read"),
        ("permission: {edit: deny, doom_loop: ask}", without("edit", "write")),
        ("permission:\n  *: deny\n  read: allow", "read glob grep"),
        ("permission: deny", ""),
        ("permissions: [{action: shell, resource: '*', effect: deny}]", without("bash")),
        ("permissions: {deny: [Bash], allow: [Bash]}", without("bash")),
        ("permissionMode: plan", without("edit", "write")),
    ],
)
def test_tools_offered(load, header, tools):
    profile, warnings = load(header)
    assert (offered(profile), warnings) == (tools, ())


@pytest.mark.parametrize(
    ("header", "allowed", "denied"),
    [
        ("tools: Bash(git:*), Bash(npm test)", ["bash:git", "bash:npm test"], ["bash:gitk"]),
        ("tools: Bash(git add:*, git log:*)", ["bash:git log -1"], ["bash:git push"]),
        ("tools: Bash, Bash(git:*)", ["bash:ls"], []),
        ("tools: [Read, Agent(a, b)]", ["task:a", "task:b"], ["task:c"]),
        ("tools: Edit(./docs/**), Write", ["edit:docs/a/b", "write:a"], ["edit:a"]),
        ("disallowedTools: Bash(rm:*), Read(/keys/*)", ["bash:ls"], ["bash:rm a", "read:keys/a"]),
        ("permission: {bash: {'*': deny, 'git *': allow}}", ["bash:git log"], ["bash:ls"]),
        ("permission: {read: {'**/*.pem': deny}}", ["read:a"], ["read:a.pem", "grep:b/a.pem"]),
        ("permission: {bash: allow}\ndisallowedTools: Bash(rm *)", ["bash:ls"], ["bash:rm a"]),
    ],
)
def test_scopes_narrow(load, header, allowed, denied):
    profile, warnings = load(header)
    assert warnings == ()
    for calls, expected in ((allowed, "allow"), (denied, "deny")):
        for tool, target in (call.split(":") for call in calls):
            access = access_to(tool, target)
            assert verdict(profile.rules, access) == expected, access


def test_external_directory_is_outside(load):
    profile, _ = load("permission: {external_directory: deny}")
    assert verdict(profile.rules, Access("read", "/etc/a", "ask", guard="outside")) == "deny"
    assert verdict(profile.rules, Access("read", "a")) == "allow"


@pytest.mark.parametrize(
    "header",
    [
        "tools: [Read, Grep",
        "tools: 5",
        "tools: [Read, {Bash: yes}]",
        "tools: Read, Bash(git",
        "tools: Read, Bash (read-only)",
        "tools: All tools except Bash, Write",
        "tools: {bash: ask}",
        "tools: Read\ntools: Bash",
        "  tools: Read",
        "disallowedTools: {Bash: true}",
        "disallowedTools: [Bash",
        "permission: {bash: denied}",
        "permission: {bash: {'rm *': }}",
        "permission: {'bash rm *': deny}",
        "tools: {'Bash(rm:*)': false}",
        "permissions: [read, write]",
        "permissions: [{action: shell, resources: [rm], effect: deny}]",
        "permission: {edit: deny}\npermissions: {bash: deny}",
    ],
)
def test_a_restriction_that_cannot_be_read_fails_closed(load, header):
    profile, (warning,) = load(header)
    assert offered(profile) == ""
    assert warning.message.endswith("the agent cannot be used")


def test_a_misspelt_restriction_warns_and_still_holds(load):
    profile, (warning,) = load("disalowedTools: Bash")
    assert offered(profile) == without("bash")
    assert "disallowedTools?" in warning.message


def test_skills_that_cannot_be_read_are_none(load):
    profile, (_,) = load("skills: {rye: 1}")
    assert profile.skills == ()


@pytest.mark.parametrize(
    ("header", "says", "tools"),
    [
        ("disallowedTools: Wirte", "did you mean write?", without("write")),
        ("tools: {bsah: false}", "did you mean bash?", without("bash")),
        ("permission: {eidt: deny}", "did you mean edit?", without("write", "edit")),
        ("permission:\nbash: deny\nedit: deny", "indent it under permission", ""),
        ("tools:\nWrite: false", "indent it under tools", ""),
    ],
)
def test_a_slip_in_what_is_forbidden_warns_and_still_holds(load, header, says, tools):
    profile, (warning,) = load(header)
    assert says in str(warning) and offered(profile) == tools


def test_other_products_tools_are_no_slips(load):
    profile, warnings = load("disallowedTools: WebFetch, BashOutput, TodoRead, reader, credit")
    assert not warnings and offered(profile) == OURS
