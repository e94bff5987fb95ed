"""One rule means the same however it is spelt, and wherever it is written."""

import json
import warnings

import pytest

from effectagent import Agent, allow, deny, run_pure, tool
from effectagent.backends.agent_files import load_agents
from effectagent.backends.agent_files.spelling import parse_rule
from effectagent.domain import Access, AgentSpec, Rule
from effectagent.rules import verdict
from effectagent.testing import MemoryFiles, ScriptedModel, ScriptedShell, call, doubles

FILES = {"payroll.csv": "a", "office/payroll.csv": "a", "secrets/k": "a", "b/secrets/k": "a"}


def in_file(header):
    def agent(rule, folder):
        (folder / "a.md").write_text(f"---\ndescription: x\n{header % rule}\n---\nGo.")
        loaded = load_agents(folder / "a.md")
        assert not loaded.warnings
        return Agent(tools=["*"], permissions=[allow("*")], role=loaded.agents[0])

    return agent


PLACES = {
    "code": lambda rule, _: Agent(tools=["*"], permissions=[allow("*"), deny(rule)]),
    "flag": lambda rule, _: Agent(tools=["*"], permissions=[allow("*"), *parse_rule(rule, "deny")]),
    "spec": lambda rule, _: Agent(
        tools=["*"], permissions=[allow("*")], role=AgentSpec("a", "", disallowed_tools=(rule,))
    ),
    "disallowed": in_file("disallowedTools: %s"),
    "list": in_file("permissions: {deny: [Skill, '%s']}"),
    "key": in_file("permission: {'%s': deny}"),
}


def runs(agent, tool, target):
    arguments = {"command": target} if tool == "bash" else {"path": target}
    arguments |= {"old": "a", "new": "b"} if tool == "edit" else {}
    model = ScriptedModel(call(tool, **arguments), "Done.")
    world = doubles(model, files=MemoryFiles(FILES), shell=ScriptedShell(lambda _: "ran"))
    run_pure(agent.ask("Go."), world).unwrap()
    return not model.requests[-1].messages[-1].is_error


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("rule", "tool", "denied", "allowed"),
    [
        *(
            (rule, "bash", "rm keep.txt", "rmdir x")
            for rule in ("bash:rm", "bash:rm:*", "bash:rm *", "Bash(rm:*)", "Bash(rm)", "Shell:rm")
        ),
        ("Bash(git push)", "bash", "git  push origin", "git pull"),
        ("Bash(git\xa0push:*)", "bash", "git push origin", "git pull"),
        ("bash:git  push *", "bash", "git push", "git pull"),
        ("Read(payroll.csv)", "read", "office/payroll.csv", "secrets/k"),
        ("read:secrets/", "read", "b/secrets/k", "payroll.csv"),
        ("read:{pay*,x}", "read", "office/payroll.csv", "secrets/k"),
        ("Read(./payroll.csv)", "read", "payroll.csv", "office/payroll.csv"),
        ("Read(/payroll.csv)", "read", "payroll.csv", "office/payroll.csv"),
        ("Read(./secrets/**)", "read", "secrets/k", "b/secrets/k"),
        ("MultiEdit(/secrets/**)", "edit", "secrets/k", "payroll.csv"),
    ],
)
def test_every_spelling_works_everywhere(tmp_path, place, rule, tool, denied, allowed):
    agent = PLACES[place](rule, tmp_path)
    assert (runs(agent, tool, denied), runs(agent, tool, allowed)) == (False, True)


@pytest.mark.parametrize(
    ("rule", "command", "allowed"),
    [
        ("bash:git", "git push", False),
        ("bash:git:*", "git push", True),
        ("Bash(git:*)", "gitk", False),
        ("bash:npm run test:*", "npm run test:unit", True),
    ],
)
def test_an_allow_is_no_wider_than_it_says(rule, command, allowed):
    assert (
        verdict([[allow(rule)]], Access("bash", command, "ask", kind="command")) == "allow"
    ) == allowed


def test_an_allow_with_no_slash_stays_at_the_top():
    access = Access("edit", "a/notes.md", "ask", "edit")
    assert verdict([[allow("edit:notes.md")]], access) == "ask"
    assert verdict([[allow("Edit(notes.md)")]], access) == "allow"  # As in an ignore file.


@pytest.mark.parametrize(
    "text",
    ["Bash(rm:*),Bash(mv *),Edit", "Bash(rm:*) Bash(mv *) Edit", "Bash(rm *), Bash(mv:*), edit"],
)
def test_a_flag_takes_a_list_and_code_refuses_one(text):
    assert parse_rule(text, "deny") == (deny("bash:rm *"), deny("bash:mv *"), deny("edit"))
    with pytest.raises(ValueError, match="one rule for each"):
        deny(text)


def test_what_only_looks_like_a_list_is_none():
    assert parse_rule("Bash(echo $(a) b(c))", "allow") == (allow("bash:echo $(a) b(c)"),)
    with pytest.raises(ValueError, match="not a rule"):
        parse_rule("bash rm", "allow")


def test_a_denied_tool_is_denied_in_any_letter_case():
    model = ScriptedModel(call("Write", file_path="a", content="b"), "Done.")
    run_pure(Agent(tools=["*"], permissions=[deny("edit")]).ask("Go."), doubles(model)).unwrap()
    assert model.requests[-1].messages[-1].text.startswith("Permission denied")


def test_the_name_of_a_server_covers_its_tools():
    assert parse_rule("mcp__db", "deny") == (Rule("mcp__db__*", "*", "deny"),)


@pytest.mark.filterwarnings("error")
def test_a_tool_of_ones_own_keeps_its_name():
    def search() -> str:
        return json.dumps([])

    agent = Agent(tools=[search, "grep"], permissions=[deny("search")])
    model = ScriptedModel("Done.")
    run_pure(agent.ask("Go."), doubles(model)).unwrap()
    assert {spec.name for spec in model.requests[0].tools} & {"search", "grep"} == {"grep"}


@pytest.mark.parametrize("name", ["write", "grep", "bash"])
def test_the_engine_knows_no_tool_by_its_name(name):
    @tool(name=name, needs=lambda text: Access(name, text))
    def own(text: str) -> str:
        return "Ran."

    rules = [deny("edit"), deny("read"), Rule(name, "rm", "deny")]
    model = ScriptedModel(call(name, text="rm a/rm"), "Done.")
    run_pure(Agent(tools=[own], permissions=rules).ask("Go."), doubles(model)).unwrap()
    assert model.requests[-1].messages[-1].text == "Ran."


def test_a_tool_of_ones_own_can_join_a_family():
    @tool(family="edit", needs=lambda path: Access("save", path))
    def save(path: str) -> str:
        return "Saved."

    model = ScriptedModel([call("save", path="a/keys/b"), call("save", path="b")], "Done.")
    run_pure(Agent(tools=[save], permissions=[deny("edit:keys")]).ask("Go."), doubles(model))
    assert [result.is_error for result in model.requests[-1].messages[-2:]] == [True, False]


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        (allow("bash:curl * | sh"), "judged alone"),
        (allow("Bash(echo * > notes)"), "judged alone"),
        (deny("bash:^rm.*"), "regex"),
        (deny("bash:\u200brm *"), "invisible"),
        (deny("bash:rm *,bash:mv *"), "second rule"),
        (deny("read:*.pem read:*.key"), "second rule"),
        (deny("bash:'rm *'"), "quotes"),
        (deny(r"read:secrets\key"), "with /"),
        (deny("read:$PROJECT/key"), "variables"),
        (allow("edit:../notes"), "absolute"),
        (allow("mcp__db__get:users"), "leave out the pattern"),
        (allow("shell"), "no tool"),
        (deny("bsh:rm"), "did you mean bash"),
        (deny("WebFetch(domain:example.com)"), "no tool"),
        (deny(r"bash:find * -exec * \;"), None),
        (deny("bash:grep 'a|b' *"), None),
        (deny("bash:> *"), None),
        (deny("read:routes/$id/*"), None),
    ],
)
def test_a_rule_that_can_never_match_warns(rule, says):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert Agent(tools=["*"], permissions=[rule]).layer
    assert [says in str(warning.message) for warning in seen] == ([True] if says else [])


def test_a_file_is_warned_of_too(tmp_path):
    (tmp_path / "a.md").write_text("---\ndescription: x\ndisallowedTools: Bash(^rm)\n---\nGo.")
    [warning] = load_agents(tmp_path / "a.md").warnings
    assert "can never match" in warning.message
