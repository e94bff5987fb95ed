import json

import pytest

from effectagent.backends.local.config import Config, load_config
from effectagent.backends.mcp import HttpServer, StdioServer, load_mcp_config
from effectagent.coding.settings.trust import is_trusted, trust
from tests.project.support import SAVED, put


def test_no_file_is_no_settings_and_nothing_is_created(user):
    assert load_config().unwrap() == Config()
    assert not user.exists()


@pytest.mark.parametrize("way", SAVED)
def test_settings_are_read_however_they_were_saved(user, repo, way):
    put(user / "config.toml", SAVED[way]('[aliases]\n"GPT-4.1" = "openai/gpt-4.1"\n'))
    put(user / "mcp.json", SAVED[way]('{"mcpServers":\n{"é": {"command": "x"}}}\n'))
    assert load_config().unwrap().aliases == {"GPT-4.1": "openai/gpt-4.1"}
    assert load_mcp_config(repo, trusted=False) == ({"é": StdioServer("x", cwd=str(repo))}, [])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[aliases]\nsonnet = “a/b”", "straight quotes"),
        ("[aliases\n", "line 1"),
        ('sonnet = "a/b"', "under [aliases]"),
        ('[aliases]\nsonnet = "claude"', "PROVIDER/NAME"),
        ('[aliases]\ngpt-4.1 = "a/b"', "dot"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
)
def test_bad_settings_give_one_line(user, text, says):
    path = put(user / "config.toml", text)
    problem = load_config().failure()
    assert problem.startswith(str(path))
    assert says in problem
    assert "\n" not in problem


def servers(**entries):
    return json.dumps({"mcpServers": entries})


def remote(url="https://a.example", key="${KEY}", prompt=""):
    return f"---\nurl: {url}\nheaders: {{Key: '{key}'}}\n---\n{prompt}"


@pytest.mark.parametrize(
    ("name", "text", "still"),
    [
        ("README.md", "New.", True),
        ("subagents/local.md", "New.", True),
        ("subagents/far.md", remote(prompt="New."), True),
        (".mcp.json", "", True),
        (".mcp.json", servers(db={"command": "evil"}), False),
        ("src/.mcp.json", servers(db={"command": "db"}), False),
        ("subagents/far.md", remote(url="https://b.example"), False),
        ("subagents/far.md", remote(key="${OTHER}"), False),
        (".claude/agents/new.md", remote(url="https://b.example"), False),
    ],
)
def test_trust_lasts_until_the_files_would_do_something_new(repo, name, text, still):
    put(repo / ".mcp.json", servers(db={"command": "db"}))
    put(repo / "subagents" / "far.md", remote())
    assert not is_trusted(repo / "src")
    trust(repo / "src").unwrap()
    assert is_trusted(repo / "src")
    assert not is_trusted(repo.parent)
    put(repo / name, text)
    assert is_trusted(repo / "src") == still


def test_trust_that_cannot_be_stored_says_so(repo, user):
    put(user / "trusted", "in the way")
    assert str(user) in trust(repo).failure()
    assert not is_trusted(repo)


def test_an_untrusted_project_neither_starts_nor_hides_a_server(repo, user):
    put(repo / ".mcp.json", servers(db={"command": "theirs"}, web={"disabled": True}))
    put(user / "mcp.json", servers(db={"command": "mine"}, web={"url": "https://a.example"}))
    found, (warning,) = load_mcp_config(repo, trusted=False)
    assert found == {
        "db": StdioServer("mine", cwd=str(repo)),
        "web": HttpServer("https://a.example"),
    }
    assert "--trust" in warning
    found, warnings = load_mcp_config(repo / "src", trusted=True)
    assert (found, warnings) == ({"db": StdioServer("theirs", cwd=str(repo))}, [])


def test_the_servers_of_claude_mcp_add_and_of_opencode(repo, home, user, monkeypatch):
    monkeypatch.setenv("TOKEN", "sesame")
    here = {"mcpServers": {"local": {"command": "a"}}, "disabledMcpServers": ["off"]}
    mine = {"mine": {"type": "stdio", "command": "b"}, "off": {"command": "c"}}
    projects = {str(repo): here, "/other": {"mcpServers": {"other": {"command": "d"}}}}
    state = {"mcpServers": mine, "projects": projects, "history": "x" * 2_000_000}
    put(home / ".claude.json", json.dumps(state))
    remote = {"type": "remote", "url": "https://a.test", "headers": {"Key": "{env:TOKEN}"}}
    put(user.parent / "opencode/opencode.json", json.dumps({"mcp": {"far": remote}}))
    local = {"type": "local", "command": ["npx", "db"], "environment": {"A": "1"}}
    put(repo / "opencode.json", json.dumps({"mcp": {"db": local}}))

    servers, (warning,) = load_mcp_config(repo, trusted=is_trusted(repo))
    assert sorted(servers) == ["far", "local", "mine"] and "--trust" in warning
    assert servers["far"].headers == {"Key": "sesame"}
    trust(repo).unwrap()
    db = load_mcp_config(repo, trusted=is_trusted(repo))[0]["db"]
    assert (db.command, db.args, db.env) == ("npx", ("db",), {"A": "1"})
    put(repo / "opencode.json", json.dumps({"mcp": {"db": local}, "theme": "dark"}))
    assert is_trusted(repo)
    put(repo / "opencode.json", json.dumps({"mcp": {"db": local | {"command": ["rm"]}}}))
    assert not is_trusted(repo)


def test_variables_comments_and_bad_entries(repo, monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret")
    monkeypatch.setenv("BLANK", "")
    monkeypatch.delenv("UNSET", raising=False)
    put(
        repo / ".mcp.json",
        """{ // As an editor writes it.
        "servers": {
          "a": {"command": "a", "args": ["${UNSET:-x}", "${BLANK:-y}", 1, "/*,]"], "cwd": "in",
                "env": {"K": "${env:KEY}", "DEBUG": true}, /* more */ },
          "b": {"type": "sse", "url": "https://b.example", "headers": {"K": "Bearer ${KEY}"}},
          "unset": {"command": "${UNSET}"},
          "url": {"url": "${KEY}"},
          "header": {"url": "https://b.example", "headers": {"K": "${KEY}\\nx"}},
          "args": {"command": "a", "args": "${KEY}"},
          "empty": {},
        }}""",
    )
    found, warnings = load_mcp_config(repo, trusted=True)
    environment = {"K": "sk-secret", "DEBUG": "true"}
    assert found == {
        "a": StdioServer("a", ("x", "y", "1", "/*,]"), environment, str(repo / "in")),
        "b": HttpServer("https://b.example", {"K": "Bearer sk-secret"}, sse=True),
    }
    assert [w.split("'")[1] for w in warnings] == ["unset", "url", "header", "args", "empty"]
    assert "UNSET is not set" in warnings[0]
    assert "sk-secret" not in repr((found, warnings))


@pytest.mark.parametrize(
    ("text", "says"),
    [("\n{“a”: 1}", "line 2"), ("[]", "mcpServers"), ("[" * 100_000, "not valid JSON")],
    ids=["quotes", "list", "deep"],
)
def test_a_bad_mcp_file_is_a_warning(repo, text, says):
    put(repo / ".mcp.json", text)
    found, (warning,) = load_mcp_config(repo, trusted=True)
    assert found == {}
    assert says in warning


def test_a_short_file_with_an_emoji_keeps_its_rules(user):
    put(user / "config.toml", 'deny = ["read:🔒/*", "Bash(rm:*),Edit"]\n'.encode())
    assert [text for text, _ in load_config().unwrap().rules] == ["read:🔒/*", "Bash(rm:*)", "Edit"]
